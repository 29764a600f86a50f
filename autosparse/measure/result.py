"""The result of a trial, and the listener that is told of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from autosparse.knobs import Config

Status = Literal["ok", "wrong", "error", "crash", "timeout"]


@dataclass(frozen=True)
class Result:
    """How one trial ended."""

    status: Status
    seconds: float | None = None
    ratio: float | None = None  # the time over the default's, from timing in turns: trials are ranked by it
    detail: str = ""


class ProgressListener:
    """A listener follows a search's progress. This base class ignores it."""

    def waiting(self) -> None:
        """Report that the search is waiting for cores or a GPU that another run has."""

    def logged(self, config: Config, result: Result) -> None:
        """Report a trial that has finished and is in the log."""
