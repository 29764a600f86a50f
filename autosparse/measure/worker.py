"""The process in which candidates are measured."""

from __future__ import annotations

from typing import Any, cast

from autosparse.measure.result import Result, Status
from autosparse.runtime import worker
from autosparse.runtime.worker import WorkerFailure

__all__ = ["Worker", "WorkerFailure"]


class Worker(worker.Worker):
    def attempt(self, method: str, *args: Any, timeout: float) -> Result:
        """Make a call that returns a `Result`, and return its failure as one too."""
        try:
            return self.call(method, *args, timeout=timeout)
        except WorkerFailure as failure:
            return Result(cast(Status, failure.status), detail=failure.detail)
