"""The results of tuning as plain events, which the log stores and a bundle writes to a file."""

from __future__ import annotations

import hashlib
import json
import uuid
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from typing import Any

from autosparse.knobs import Config
from autosparse.matrix.codings import CODINGS
from autosparse.matrix.features import row_histogram, thumbnail
from autosparse.matrix.scales import SCALED
from autosparse.measure.result import Result
from autosparse.schedule.workload import Workload

Event = dict[str, Any]  # as JSON holds it. docs/log.md has the fields, which are the tables' columns

KEY = ("op", "params", "fingerprint", "dtype", "width", "device", "threads")
TRAITS = "value traits"  # among the params, if the values that were measured with had any
RESULTS_HEADER = {"autosparse_results": 1}  # the first line of a file of events, with its format's version


def workload_key(workload: Workload) -> dict[str, object]:
    signature = workload.signature
    params = signature.params | {TRAITS: workload.traits} if workload.traits else signature.params
    if workload.second_pattern.fingerprint != workload.pattern.fingerprint:
        params = params | {"B": workload.second_pattern.fingerprint}
    what = signature.op.name, params, workload.pattern.fingerprint, signature.dtype.name
    return dict(zip(KEY, (*what, signature.width, workload.device.name, workload.threads), strict=True))


def key_digest(key: Mapping[str, object]) -> str:
    """Return a workload's id, which is the same in every log."""
    return hashlib.sha256(json.dumps({n: key[n] for n in KEY}, sort_keys=True).encode()).hexdigest()[:32]


def workload_id(workload: Workload) -> str:
    return key_digest(workload_key(workload))


def serving_ids(workload: Workload) -> list[str]:
    """Return the ids whose records serve a workload: its own, and then those for values with other traits."""
    if not workload.can_use_traits:
        return [workload_id(workload)]
    if not workload.signature.vector_operand:
        return [
            workload_id(workload),
            workload_id(replace(workload, coding=None if workload.coding else "equal")),
        ]
    others = [
        replace(workload, coding=coding, is_symmetric=is_symmetric)
        for is_symmetric in (False, True)
        for coding in (None, *CODINGS, SCALED)
    ]
    return list(dict.fromkeys(map(workload_id, [workload, *others])))


@dataclass(frozen=True)
class Journal:
    """A journal turns one workload's results into events, and passes each to `write`."""

    write: Callable[[Event], None]
    workload: Workload
    generator: int

    def add_workload(self, name: str) -> None:
        pattern = self.workload.pattern
        facts = {
            "name": name.encode(errors="replace").decode(),  # a file's name need not be valid text
            "features": asdict(self.workload.features),
            "thumbnail": thumbnail(pattern),
            "row_histogram": row_histogram(pattern),
        }
        if profile := self.workload.device.profile:
            self.write({"event": "device", **profile.facts})
        self.write(
            {"event": "workload", "id": workload_id(self.workload), **workload_key(self.workload), **facts}
        )

    def add_baselines(self, baselines: dict[str, float]) -> None:
        self.write({"event": "baselines", "workload_id": workload_id(self.workload), "baselines": baselines})

    def add_trial(self, config: Config, result: Result) -> None:
        self.write({"event": "trial", **self._stamp(), "config": dict(config), **asdict(result)})

    def add_runoff(self, seconds: dict[Config, float], baselines: dict[str, float]) -> None:
        """Record the finalists' seconds, which are listed from the winner down."""
        ranked = [{"config": dict(config), "seconds": time} for config, time in seconds.items()]
        self.write({"event": "runoff", **self._stamp(), "finalists": ranked, "baselines": baselines})

    def _stamp(self) -> Event:
        return {
            "id": uuid.uuid4().hex,
            "workload_id": workload_id(self.workload),
            "created": datetime.now(UTC).isoformat(),
            "generator": self.generator,
        }
