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

_BASELINES = {"default": "default", "scipy": "SciPy", "cusparse": "cuSPARSE"}


@dataclass(frozen=True)
class Finding:
    record: Record
    features: dict[str, Any]
    thumbnail: list[list[int]]
    histogram: list[int]
    trials: list[tuple[str, float | None]]  # each one's format and seconds, in their order
    formats: dict[str, float]  # the seconds of each one's best, from the fastest
    baselines: dict[str, float]

    @property
    def density(self) -> float:
        """Like `variance`, it is kept above zero for a logarithmic axis."""
        return max(self.features["density"], 1e-9)

    @property
    def variance(self) -> float:
        return max(self.features["row_variance"], 0.1)


def findings(db: Database, selection: Selection) -> list[Finding]:
    """With a format, those that it wins."""
    with reading(db) as connection:
        found = [_finding(connection, row) for row in selection.rows(connection)] if connection else []
    return [finding for finding in found if finding and selection.pin.admits(finding.record.config)]


def _finding(connection: Connection, row: Row[Any]) -> Finding | None:
    if (record := best_of(connection, row, Pin())) is None:
        return None
    # The machine's pace drifts between trials, so they are shown at that of the latest run-off.
    pace = record.baselines.get("default")
    trials = [
        (t.format, t.ratio * pace if t.ratio and pace else t.seconds) for t in trials_of(connection, row)
    ]
    bests = (best_of(connection, row, Pin(format)) for format in {record.format, *(f for f, _ in trials)})
    formats = {
        best.format: best.seconds for best in sorted(filter(None, bests), key=lambda best: best.seconds)
    }
    thumbnail = [_counts(line) for line in row.thumbnail] if isinstance(row.thumbnail, list) else []
    baselines = {_BASELINES.get(name, name): seconds for name, seconds in record.baselines.items()}
    return Finding(record, row.features, thumbnail, _counts(row.row_histogram), trials, formats, baselines)


def _counts(values: object) -> list[int]:
    valid = isinstance(values, list) and all(type(n) is int and 0 <= n < 2**32 for n in values)
    return values[:64] if valid else []  # type: ignore[index]
