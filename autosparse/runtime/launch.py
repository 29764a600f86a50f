"""Launching a CPU kernel's tasks on the pool, whether it was built here or loaded from a file."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from autosparse.runtime import shutdown
from autosparse.runtime.arrays import aligned_empty
from autosparse.runtime.pool import Pool


class Program(Protocol):
    def __call__(self, operands: Sequence[Any], out: Any, beside_torch: bool = False) -> object:
        """Run on NumPy or torch arrays that are known to fit. Return True if padding may have made a NaN."""


@dataclass(frozen=True)
class Code:
    """A loaded kernel."""

    pool: Pool
    task: Any
    merge: Callable[..., None] | None = (
        None  # adds the spare rows, which are the last argument, to the result
    )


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


class Launch(threading.local):
    """A kernel with all of its arguments but the operands and the result.

    Each calling thread runs `__init__` for itself, and so gets its own scratch arrays.
    """

    def __init__(
        self,
        code: Code,
        tasks: int,
        threads: int,
        arguments: Sequence[Any],
        spare_rows: np.ndarray | None = None,
    ) -> None:
        from tvm_ffi import from_dlpack

        arrays = [from_dlpack(a.new() if isinstance(a, Scratch) else np.asarray(a)) for a in arguments]
        team = max(1, min(threads, tasks))
        runs = [partial(run, code.task, tasks, team, *arrays) for run in code.pool.launchers]
        self._steps = runs, code.merge and partial(code.merge, from_dlpack(spare_rows), arrays[-1])

    @shutdown.calls_kernels
    def run(self, operands: Sequence[Any], out: Any, beside_torch: bool = False) -> int:
        """This is a `Program`."""
        if shutdown.exiting_thread:
            shutdown.park()
        runs, merge = self._steps
        suspect = runs[beside_torch](*operands, out)
        if merge:
            merge(out)
        return suspect
