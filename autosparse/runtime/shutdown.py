"""Keeps daemon threads out of native calls when Python shuts down.

Python ends a daemon thread by unwinding its stack when it next asks for the GIL. If that happens inside
tvm_ffi or torch, the unwinding meets a C++ destructor, and the process aborts. So the exit waits for the
calls in progress, and a thread that begins another one is parked.
"""

import atexit
import sys
import threading
import time
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_GRACE_SECONDS = 0.05  # for a thread that is between two calls to reach the second

has_kernels = False  # whether any has been loaded
exiting_thread: int | None = None
_callers: set[CodeType] = set()
_locks: list[Any] = []


def calls_kernels(function: Function) -> Function:
    """Make the exit wait for calls of this function, which must itself begin as follows.

        if shutdown.exiting_thread:
            shutdown.park()

    A wrapper that did so would slow down small kernels.
    """
    _callers.add(function.__code__)
    return function


def park() -> None:
    """Block for ever, unless this is the thread that shuts Python down."""
    if threading.get_ident() != exiting_thread:
        threading.Event().wait()


def acquire_at_exit(lock: Any) -> None:
    """Make the exit wait for whoever holds this lock, and keep other threads from taking it afterwards."""
    _locks.append(lock)


def _finish_calls() -> None:
    global exiting_thread
    if not (has_kernels or "tvm_ffi" in sys.modules) or len(sys._current_frames()) == 1:
        return
    exiting_thread = threading.get_ident()
    for lock in _locks:
        lock.acquire()
    _wait_for_calls()
    time.sleep(_GRACE_SECONDS)
    _wait_for_calls()


def _wait_for_calls() -> None:
    while any(map(_is_in_call, sys._current_frames().values())):
        time.sleep(0.001)


def _is_in_call(frame: FrameType | None) -> bool:
    """Return whether the stack that ends in this frame is in a marked function, and not parked."""
    while frame is not None and frame.f_code is not park.__code__:
        if frame.f_code in _callers:
            return True
        frame = frame.f_back
    return False


class _AfterExitHandlers:
    """`atexit` lets go of its arguments after the last handler, which may still need a daemon's work."""

    def __del__(self) -> None:
        _finish_calls()


atexit.register(id, _AfterExitHandlers())
