"""How a trial ended."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "wrong", "error", "crash", "timeout"]


@dataclass(frozen=True)
class Result:
    status: Status
    seconds: float | None = None
    ratio: float | None = None  # the time over the default's, from timing in turns: trials are ranked by it
    detail: str = ""
