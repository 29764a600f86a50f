"""The result of a tuning run."""

from __future__ import annotations

from dataclasses import dataclass, field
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
    untuned: dict[str, float] = field(
        default_factory=dict
    )  # the seconds of a call without tuning, by baseline

    @property
    def calls_to_repay(self) -> dict[str, int | None]:
        """For each baseline, the calls after which the time saved exceeds the time spent tuning."""
        savings = {name: seconds - self.record.seconds for name, seconds in self.untuned.items()}
        return {name: int(self.seconds / saved) + 1 if saved > 0 else None for name, saved in savings.items()}

    def to_json(self) -> dict[str, object]:
        run = {"trials": self.trials, "failures": self.failures, "tuning_seconds": self.seconds}
        calls = self.calls_to_repay
        repaid = {
            "calls_to_repay": calls.get("predicted", calls.get("default")),
            "calls_to_repay_over": calls,
        }
        return self.record.to_json() | run | repaid
