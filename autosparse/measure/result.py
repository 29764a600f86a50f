"""How a trial ended, and who is told."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from autosparse.knobs import Config

Status = Literal["ok", "wrong", "error", "crash", "timeout"]


@dataclass(frozen=True)
class Result:
    status: Status
    seconds: float | None = None
    ratio: float | None = None  # the time over the default's, from timing in turns: trials are ranked by it
    detail: str = ""


class ProgressListener:
    def waiting(self) -> None:
        """Another run has the cores or the GPU."""

    def logged(self, config: Config, result: Result) -> None:
        """A trial has finished, and is in the log."""
