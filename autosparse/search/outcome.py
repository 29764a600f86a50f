"""The result of a tuning run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from autosparse.records.record import Record


@dataclass(frozen=True)
class Outcome:
    """The best record after a tuning run, and what the run cost."""

    record: Record
    trials: int  # in this run
    failures: int
    seconds: float

    @property
    def calls_to_repay(self) -> int | None:
        """The number of calls after which the time saved over the default exceeds the time spent tuning."""
        saved = self.record.baselines.get("default", 0) - self.record.seconds
        return int(self.seconds / saved) + 1 if saved > 0 else None

    def to_json(self) -> dict[str, object]:
        run = {"trials": self.trials, "failures": self.failures, "tuning_seconds": self.seconds}
        return {**self.record.to_json(), **run, "calls_to_repay": self.calls_to_repay}
