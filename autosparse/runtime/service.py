"""Work that is done away from the user's process: compiling, predicting and reading the log.

TVM, XGBoost and SQLAlchemy take seconds to import and hundreds of megabytes, and are not safe across an
interrupt or a fork. So they run in a helper process, which starts when it is first needed and ends when it
has been idle for a while. Background work has a second one, of low priority, so that no call waits for it.
"""

from __future__ import annotations

import ctypes
import os
import signal
import threading
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from autosparse.concurrency.background import in_background
from autosparse.errors import AutosparseError, CompileError
from autosparse.runtime import worker

Value = TypeVar("Value")

_IDLE_SECONDS = 30
_LOW_PRIORITY = 10  # as `nice` counts. At 19 it would hardly advance beside kernels that fill the cores


def run(function: Callable[..., Value], *args: Any) -> Value:
    """Call a module-level function in the helper process. Its errors and warnings arrive here."""
    if worker.is_worker:
        return function(*args)
    service = _background if getattr(_thread, "is_background", False) else _foreground
    value, error, messages = service.run(function, args)
    for message in messages:
        warnings.warn(message, stacklevel=1)
    if error:
        raise error
    return value


def start(action: Callable[[], Value]) -> Future[Value] | None:
    """Start an action on a thread whose `run` has low priority. Return None while another is under way."""
    if not _background.is_taken.acquire(blocking=False):
        return None

    def work(taken: threading.Lock = _background.is_taken) -> Value:
        _thread.is_background = True
        try:
            return action()
        finally:
            taken.release()

    try:
        return in_background(work)
    except RuntimeError:  # no more threads can start, as when Python is shutting down
        _background.is_taken.release()
        return None


class _Service:
    def __init__(self, niceness: int) -> None:
        self._niceness = niceness
        self._worker: worker.Worker | None = None
        self._lock, self.is_taken = threading.Lock(), threading.Lock()
        os.register_at_fork(after_in_child=self._forget)

    def run(self, function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, Any, list[str]]:
        environment = {name: value for name, value in os.environ.items() if name not in worker.ONE_THREAD}
        with self._lock:
            try:
                return self._request(function, args, environment)
            except worker.WorkerFailure:  # it may have ended for idleness just then
                pass
            try:
                return self._request(function, args, environment)
            except worker.WorkerFailure as failure:
                raise CompileError(f"autosparse's helper process failed: {failure}") from None

    def _request(self, *request: Any) -> Any:
        try:
            if self._worker is None:
                self._worker = worker.Worker(preload=__name__, niceness=self._niceness)
                self._worker.host(_Host)
            return self._worker.call("run", *request)
        except BaseException:  # after an interrupt, an answer may still be on its way
            if self._worker:
                self._worker.close()
            self._worker = None
            raise

    def _forget(self) -> None:
        """In a forked child, leave the parent's helper alone. Freeing its pipe could write half a request."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._worker))
        self._worker, self._lock, self.is_taken = None, threading.Lock(), threading.Lock()


class _Host:
    """The helper process's side."""

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], environment: dict[str, str]) -> Any:
        signal.alarm(0)
        for name in os.environ.keys() - environment.keys() - worker.ONE_THREAD.keys():
            del os.environ[name]
        os.environ.update(environment)
        value = error = None
        with warnings.catch_warnings(record=True) as caught:
            try:
                value = function(*args)
            except Exception as raised:
                error = raised
                if not isinstance(error, AutosparseError):
                    error.add_note(f"In the helper process:\n{traceback.format_exc()}")
        signal.alarm(_IDLE_SECONDS)  # which ends the process
        return value, error, [str(each.message) for each in caught if "autosparse" in str(each.message)]


_thread = threading.local()
_foreground, _background = _Service(0), _Service(_LOW_PRIORITY)
