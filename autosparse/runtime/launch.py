"""Launching a CPU kernel's tasks on the pool, whether it was built here or loaded from a file."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from autosparse.hardware.threads import current_limit
from autosparse.runtime import ffi, shutdown
from autosparse.runtime.arrays import aligned_empty
from autosparse.runtime.pool import Code


class Program(Protocol):
    def __call__(self, operands: Sequence[Any], out: Any, beside_torch: bool = False) -> object:
        """Run on `ffi.Arguments` arrays that are known to fit. Return True if padding may have made a NaN."""


@dataclass(frozen=True)
class Scratch:
    """An array of which each calling thread needs its own."""

    shape: tuple[Any, Any]
    dtype: str
    zeroed: bool = False

    def new(self) -> np.ndarray:
        array = aligned_empty(self.shape, np.dtype(self.dtype))
        if self.zeroed:
            array.fill(0)
        return array


class Launch:
    """A kernel with all of its arguments but the operands and the result."""

    def __init__(
        self,
        code: Code,
        tasks: int,
        threads: int,
        arguments: Sequence[Any],
        spare_rows: np.ndarray | None = None,
        follows_limits: bool = False,
    ) -> None:
        """With `follows_limits`, each call keeps to the user's current limit on threads."""
        self._code, self._tasks, self._team = code, tasks, max(1, min(threads, tasks))
        self._arguments, self._spare_rows = arguments, spare_rows
        self._follows_limits = follows_limits and self._team > 1
        has_scratch = any(isinstance(argument, Scratch) for argument in arguments)
        self._state = _ThreadState() if has_scratch else _State()

    @shutdown.calls_kernels
    def run(self, operands: Sequence[Any], out: Any, beside_torch: bool = False) -> int:
        """Run the kernel, as the `Program` protocol describes."""
        if shutdown.exiting_thread:
            shutdown.park()
        team = min(self._team, current_limit()) if self._follows_limits else self._team
        try:
            run, merge = self._state.calls[team, beside_torch]
        except KeyError:
            run, merge = self._bind(team, beside_torch)
        suspect = run(*operands, out)
        if merge:
            merge(out)
        return suspect

    def _bind(self, team: int, beside_torch: bool) -> tuple[Any, Any]:
        code, pool, state = self._code, self._code.pool, self._state
        if not state.arrays:
            state.arrays = list(map(_made, self._arguments))
        run = pool.bind(pool.runner(beside_torch), code.task, self._tasks, team, *state.arrays)
        merge = code.merge and pool.bind(code.merge, self._spare_rows, state.arrays[-1])
        state.calls[team, beside_torch] = run, merge
        return run, merge


def _made(argument: Any) -> Any:
    if isinstance(argument, Scratch):
        return argument.new()
    return argument if isinstance(argument, int | ffi.Object) else np.asarray(argument)


class _State:
    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self.calls: dict[tuple[int, bool], tuple[Any, Any]] = {}


class _ThreadState(_State, threading.local):
    """Each calling thread has its own, and so its own scratch arrays."""
