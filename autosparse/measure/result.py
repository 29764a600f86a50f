"""How a trial ended."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "wrong", "error", "crash", "timeout"]


@dataclass(frozen=True)
class Result:
    status: Status
    seconds: float | None = None
    default_seconds: float | None = None  # timed in turns with it, since a machine's speed drifts
    detail: str = ""

    @property
    def ratio(self) -> float | None:
        """The time over the default's: what trials are compared by."""
        return self.seconds / self.default_seconds if self.seconds and self.default_seconds else None
