"""Adding a bundle's results or an export to the log. They come from elsewhere, so each line is checked."""

from __future__ import annotations

import json
import math
from collections import Counter
from datetime import datetime
from pathlib import Path
from typing import Any, get_args

from autosparse.backends.configs import checked
from autosparse.errors import InputError
from autosparse.matrix.features import Features
from autosparse.measure.journal import RESULTS_HEADER, Event, key_digest
from autosparse.measure.result import Status
from autosparse.records.location import Database
from autosparse.records.writer import store

_COMMON_FIELDS = {"id": str, "workload_id": str, "created": str, "generator": int}
_FIELDS: dict[str, dict[str, Any]] = {
    "device": {"name": str, "isa": str, "l1": int, "l2": int, "l3": int},
    "workload": {
        **dict.fromkeys(("id", "op", "fingerprint", "dtype", "device", "name"), str),
        "params": dict,
        "width": int | None,
        "threads": int,
        "features": dict,
        "thumbnail": list,
        "row_histogram": list,
    },
    "baselines": {"workload_id": str, "baselines": dict},
    "trial": {
        **_COMMON_FIELDS,
        "config": dict,
        "status": str,
        "detail": str,
        "seconds": float | None,
        "ratio": float | None,
    },
    "runoff": {**_COMMON_FIELDS, "finalists": list, "baselines": dict},
}


def import_results(db: Database, path: Path) -> tuple[Counter[str], bool]:
    """Add all of a results file to the log, or none of it.

    Return the number of new events of each kind, and whether the file's last line was cut off.
    """
    events, cut_off = _read(path)
    return store(db, events), cut_off


def _read(path: Path) -> tuple[list[Event], bool]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    events: list[Event] = []
    workloads: set[str] = set()
    has_header = False
    for number, line in ((n, line) for n, line in enumerate(lines, start=1) if line.strip()):
        try:
            event = json.loads(line)
            if event == RESULTS_HEADER:  # it is repeated where a runner appended to the file
                has_header = True
            elif not has_header:
                raise ValueError(f"a results file of this version starts with {json.dumps(RESULTS_HEADER)}")
            else:
                events.append(_checked(event, workloads))
        except (ValueError, TypeError, KeyError) as error:
            if has_header and number == len(lines) and isinstance(error, json.JSONDecodeError):
                return events, True  # the runner was stopped as it wrote
            raise InputError(f"{path}, line {number}: {error}") from None
    if not has_header:
        raise InputError(f"{path}: the file is empty")
    return events, False


def _checked(event: Any, workloads: set[str]) -> Event:
    """Return the event if it is valid. `workloads` collects the ids of the workloads seen so far."""
    if not isinstance(event, dict) or (fields := _FIELDS.get(event.get("event", ""))) is None:
        raise ValueError(f"an event must be one of {', '.join(_FIELDS)}")
    if event.keys() != {"event", *fields} or not all(
        isinstance(event[name], kind) for name, kind in fields.items()
    ):
        raise ValueError(f"a {event['event']} must have exactly {', '.join(fields)}, each of its type")
    if event["event"] == "workload":
        Features(**event["features"])
        if event["id"] != key_digest(event):
            raise ValueError("the workload's id is not the digest of its key")
        workloads.add(event["id"])
    elif event["event"] != "device" and event["workload_id"] not in workloads:
        raise ValueError("its workload does not come before it")
    if "created" in event:
        datetime.fromisoformat(event["created"])
    if event.get("status", "ok") not in get_args(Status):
        raise ValueError(f"status must be one of {', '.join(get_args(Status))}")
    _check_measurements(event)
    return event


def _check_measurements(event: Event) -> None:
    """Check the configs and times in an event, and put each config in its canonical form."""
    times = list(event.get("baselines", {}).values())
    measurements = [event] if "config" in event else event.get("finalists", [])
    for measurement in measurements:
        measurement["config"] = dict(checked(dict(measurement["config"])))
        if measurement.get("status", "ok") == "ok":
            times += [measurement["seconds"], measurement.get("ratio", 1.0)]
    all_positive = all(isinstance(time, float) and 0 < time < math.inf for time in times)
    if not all_positive or event.get("finalists") == []:
        raise ValueError("a time must be a positive number")
