"""A runner on a Dask worker. Only measuring happens there: the search and the log stay with the client.

So a worker needs neither the matrix's file nor the log's password, and one process logs each trial.
"""

from __future__ import annotations

import contextlib
import os
import pickle
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

from distributed import Client, KilledWorker

from autosparse.errors import AutosparseError
from autosparse.measure.result import Result
from autosparse.measure.worker import WorkerFailure
from autosparse.schedule.workload import Workload
from autosparse.search.runner import LocalRunner

_POLL = 1.0  # seconds between checks that a silent worker still exists


class WorkerLost(Exception):
    """The Dask worker has gone, which says nothing about the config that it was measuring."""


class RemoteRunner:
    """A proxy for a `LocalRunner` on a Dask worker.

    Dask drops that runner when its future is released or its client dies, which ends the measuring process.
    """

    patience = None

    def __init__(self, client: Client, address: str) -> None:
        self._client, self._address, self.is_alive = client, address, True
        self._runner = self._submit(LocalRunner)
        self._worker_pid = self.run(os.getpid)

    def attempt(self, method: str, *args: Any, timeout: float) -> Result:
        return self._ask("attempt", method, *args, timeout=timeout)

    def reserve(self, workload: Workload) -> bool:
        return self._ask("reserve", workload)

    def release(self) -> None:
        with contextlib.suppress(WorkerLost):
            self._ask("release")

    def host(self, make: Callable[..., Any], *args: Any) -> None:
        self._ask("host", make, *args)

    def call(self, method: str, *args: Any, timeout: float | None = None) -> Any:
        return self._ask("call", method, *args, timeout=timeout)

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function on the worker, and raise `WorkerLost` if the worker goes away."""
        future = self._submit(function, *args)
        while True:
            try:
                return future.result(_POLL)
            except TimeoutError:
                if self._address not in self._client.nthreads():
                    raise WorkerLost from None
            except (CancelledError, KilledWorker):
                raise WorkerLost from None

    def _submit(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._client.submit(function, *args, workers=[self._address], pure=False)

    def _ask(self, method: str, *args: Any, **options: Any) -> Any:
        request: Any = pickle.dumps((method, args, options), protocol=5)
        if len(request) > 1 << 20:  # as a part of a task, a matrix would burden the scheduler
            try:
                [request] = self._client.scatter([request], workers=[self._address], hash=False, direct=False)
            except (OSError, KeyError, ValueError):
                raise WorkerLost from None
        self.is_alive, answer = self.run(_answer, self._runner, self._worker_pid, request)
        if isinstance(answer, Exception):
            raise answer
        return answer


def _answer(runner: LocalRunner, worker_pid: int, request: bytes) -> tuple[bool, Any]:
    """Serve one request on the worker. Return whether the runner is alive, and its result or error."""
    if os.getpid() != worker_pid:  # a new worker at the old address has recreated the runner
        return False, WorkerLost()
    method, args, options = pickle.loads(request)
    try:
        answer = getattr(runner, method)(*args, **options)
    except (WorkerFailure, AutosparseError) as error:
        answer = error.with_traceback(None)  # the traceback would keep the runner alive
    return runner.is_alive, answer
