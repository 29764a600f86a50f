"""What the report says of each workload."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Row

from autosparse.records.connection import reading
from autosparse.records.location import Database
from autosparse.records.queries import best_of, trials_of
from autosparse.records.record import Record
from autosparse.records.selection import Selection
from autosparse.schedule.pin import Pin
from autosparse.schedule.words import BASELINES


@dataclass(frozen=True)
class Finding:
    """Everything that the report shows of one workload."""

    record: Record
    features: dict[str, Any]
    thumbnail: list[list[int]]
    histogram: list[int]
    trials: list[tuple[str, float | None]]  # each trial's format and seconds, oldest first
    formats: dict[str, float]  # each format's best seconds, fastest first
    baselines: dict[str, float]

    @property
    def density(self) -> float:
        """The density. Like `variance`, it is kept above zero for a logarithmic axis."""
        return max(self.features["density"], 1e-9)

    @property
    def variance(self) -> float:
        return max(self.features["row_variance"], 0.1)


def findings(db: Database, selection: Selection) -> list[Finding]:
    """Return a finding for each selected workload. A pinned format selects the workloads that it wins."""
    with reading(db) as connection:
        found = [_finding(connection, row) for row in selection.rows(connection)] if connection else []
    return [finding for finding in found if finding and selection.pin.admits(finding.record.config)]


def _finding(connection: Connection, row: Row[Any]) -> Finding | None:
    if (record := best_of(connection, row, Pin())) is None:
        return None
    # The machine's speed drifts between trials, so they are scaled to its speed in the latest run-off.
    default_seconds = record.baselines.get("default")
    trials = [
        (t.format, t.ratio * default_seconds if t.ratio and default_seconds else t.seconds)
        for t in trials_of(connection, row)
    ]
    bests = (best_of(connection, row, Pin(format)) for format in {record.format, *(f for f, _ in trials)})
    formats = {
        best.format: best.seconds for best in sorted(filter(None, bests), key=lambda best: best.seconds)
    }
    thumbnail = [_counts(line) for line in row.thumbnail] if isinstance(row.thumbnail, list) else []
    baselines = {
        BASELINES.get(name, name).removeprefix("the "): seconds for name, seconds in record.baselines.items()
    }
    return Finding(record, row.features, thumbnail, _counts(row.row_histogram), trials, formats, baselines)


def _counts(values: object) -> list[int]:
    """Return a logged list of counts, or an empty one if it is damaged."""
    valid = isinstance(values, list) and all(type(n) is int and 0 <= n < 2**32 for n in values)
    return values[:64] if valid else []  # type: ignore[index]
