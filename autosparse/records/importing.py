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

_STAMP = {"id": str, "workload_id": str, "created": str, "generator": int}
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
        **_STAMP,
        "config": dict,
        "status": str,
        "detail": str,
        "seconds": float | None,
        "ratio": float | None,
    },
    "runoff": {**_STAMP, "finalists": list, "baselines": dict},
}


def import_results(db: Database, path: Path) -> tuple[Counter[str], bool]:
    """All of the file or nothing. Returns the new events of each kind, and whether it was cut off."""
    events, cut_off = _read(path)
    return store(db, events), cut_off


def _read(path: Path) -> tuple[list[Event], bool]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    events: list[Event] = []
    workloads: set[str] = set()
    versioned = False
    for number, line in ((n, line) for n, line in enumerate(lines, start=1) if line.strip()):
        try:
            if (
                event := json.loads(line)
            ) == RESULTS_HEADER:  # it comes again where a runner added to the file
                versioned = True
            elif not versioned:
                raise ValueError(f"a results file of this version starts with {json.dumps(RESULTS_HEADER)}")
            else:
                events.append(_checked(event, workloads))
        except (ValueError, TypeError, KeyError) as error:
            if versioned and number == len(lines) and isinstance(error, json.JSONDecodeError):
                return events, True  # the runner was stopped as it wrote
            raise InputError(f"{path}, line {number}: {error}") from None
    if not versioned:
        raise InputError(f"{path}: the file is empty")
    return events, False


def _checked(event: Any, workloads: set[str]) -> Event:
    if not isinstance(event, dict) or (fields := _FIELDS.get(event.get("event", ""))) is None:
        raise ValueError(f"an event must be one of {', '.join(_FIELDS)}")
    if event.keys() != {"event", *fields} or not all(
        isinstance(event[name], kind) for name, kind in fields.items()
    ):
        raise ValueError(f"a {event['event']} must have just {', '.join(fields)}, each of its type")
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
    times = list(event.get("baselines", {}).values())
    for timed in event.get("finalists", [event] * ("config" in event)):
        timed["config"] = dict(checked(dict(timed["config"])))
        times += [timed["seconds"], timed.get("ratio", 1.0)] * (timed.get("status", "ok") == "ok")
    if (
        not all(isinstance(time, float) and 0 < time < math.inf for time in times)
        or event.get("finalists") == []
    ):
        raise ValueError("a time must be a positive number")
    return event
