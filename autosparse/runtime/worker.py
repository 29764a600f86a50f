"""An object in another process, where a crash or a hang costs only the call that caused it.

The process is a plain `python -c`. Unlike multiprocessing it does not import the caller's main
module, so it works from an unguarded script or a notebook.
"""

from __future__ import annotations

import contextlib
import errno
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from autosparse.errors import DeviceError, TuningError

# tvm_ffi would spend seconds importing torch, which the worker never uses. XGBoost would import
# scikit-learn, and with it `scipy.stats`, which fails on the hidden torch.
_BOOT = """
import sys
sys.path[:] = sys.argv[2:]
sys.modules["torch"] = sys.modules["sklearn"] = None
from autosparse.runtime.worker import serve
serve(sys.argv[1])
"""
# A spinning BLAS thread would spoil the timings, and so would Dask's setting for the allocator.
_DASKS_MALLOC = "MALLOC_TRIM_THRESHOLD_"
ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")


is_worker = False  # whether this process is one


class WorkerFailure(Exception):
    def __init__(self, status: str, detail: str) -> None:
        super().__init__(detail)
        self.status, self.detail = status, detail

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerFailure, (self.status, self.detail)


class Worker:
    """The process starts at once, and imports `preload` while its owner does other things."""

    _owner = 0  # the process that started it, and not a fork of that

    def __init__(self, preload: str, patience: float | None = None, niceness: int = 0) -> None:
        """`patience` is the seconds that making the hosted object may take."""
        self._preload, self.patience, self._niceness = preload, patience, niceness
        self._hosted: tuple[Callable[..., Any], tuple[Any, ...]] | None = None
        self._start()

    def host(self, make: Callable[..., Any], *args: Any) -> None:
        """Make the object that calls go to. It is made again whenever the process has to be."""
        self._hosted = (make, args)
        self._hosting = False
        self._retry_if_killed(self._revive)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, method: str, *args: Any, timeout: float | None = None) -> Any:
        def request() -> Any:
            self._revive()
            return self._exchange((method, args), timeout)

        return self._retry_if_killed(request)

    def close(self) -> None:
        self._stop()

    def __del__(self) -> None:
        if self._owner == os.getpid():
            self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _retry_if_killed(self, action: Callable[[], Any]) -> Any:
        """SIGKILL comes from outside, so it is blamed on the call only if that is killed twice."""
        try:
            return action()
        except WorkerFailure as failure:
            if failure.detail != _ended_by(signal.SIGKILL):
                raise
        return action()

    def _revive(self) -> None:
        if not self.is_alive:
            self._stop()
            self._start()
        if not self._hosting:
            self._exchange(self._hosted, self.patience)
            self._hosting = True

    def kill(self) -> None:
        """End the process, with any compiler that it has started. Another thread may be waiting for it."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _stop(self) -> None:
        self.kill()
        with contextlib.suppress(BrokenPipeError):
            self._process.__exit__(None, None, None)
        self._process.wait()
        self._stderr.close()

    def _start(self) -> None:
        self._hosting = False
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the process)
        self._process: Any = subprocess.Popen(
            [sys.executable, "-c", _BOOT, self._preload, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            env={name: value for name, value in os.environ.items() if name != _DASKS_MALLOC} | ONE_THREAD,
            process_group=0,  # Ctrl-C is for the owner to handle
        )
        self._owner = os.getpid()
        if self._niceness:
            priority = os.getpriority(os.PRIO_PROCESS, 0) + self._niceness
            os.setpriority(os.PRIO_PROCESS, self._process.pid, priority)

    def _exchange(self, request: object, timeout: float | None) -> Any:
        process = self._process
        try:
            pickle.dump(request, process.stdin, protocol=5)
            process.stdin.flush()
            answer = select.poll()
            answer.register(process.stdout, select.POLLIN)
            if not answer.poll(None if timeout is None else timeout * 1000):
                self._stop()
                raise WorkerFailure("timeout", f"no answer in {timeout:.1f} s")
            status, value = pickle.load(process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            raise WorkerFailure("crash", self._cause_of_death()) from None
        if status == "crash":  # a kernel's fault spoils the GPU for the rest of the process
            self._stop()
        if status == "machine":
            raise TuningError(f"the machine cannot measure: {value}")
        if status != "ok":
            raise WorkerFailure(status, value)
        return value

    def _cause_of_death(self) -> str:
        if (code := self._process.wait()) < 0:
            return _ended_by(-code)
        self._stderr.seek(0)
        last_words = self._stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"the worker ended with status {code}: {last_words}"


def _ended_by(number: int) -> str:
    return f"the worker ended by {signal.Signals(number).name}"


def serve(preload: str) -> None:
    """The worker's side: answer requests until the owner goes away."""
    requests, answers = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not reach the pipe
    threading.Thread(target=_die_with, args=(os.getppid(),), daemon=True).start()
    with contextlib.suppress(OSError):  # if memory runs out, the system ends this and not its owner
        Path("/proc/self/oom_score_adj").write_text("1000")
    global is_worker
    is_worker = True
    __import__(preload)
    hosted = None
    while requests.peek(1):
        action, args = pickle.load(requests)
        try:
            if callable(action):
                hosted = None  # frees the last one's memory first
                hosted, answer = action(*args), ("ok", None)
            else:
                answer = ("ok", getattr(hosted, action)(*args))
        except Exception as error:
            answer = (_status_of(error), f"{type(error).__name__}: {error}")  # type: ignore[assignment]
        pickle.dump(answer, answers, protocol=5)
        answers.flush()


def _status_of(error: Exception) -> str:
    """Classify an error. A full disk is the machine's fault, and not the candidate's."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS):
        return "machine"
    return "crash" if isinstance(error, DeviceError) else "error"


def _die_with(owner: int) -> None:
    """End this process when its owner ends. A hung kernel would never notice the closed pipe."""
    while os.getppid() == owner:
        time.sleep(0.25)
    os.killpg(0, signal.SIGKILL)
