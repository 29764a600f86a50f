"""Running passes: those of a structural operator, and those that only do what NumPy can, but faster."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from autosparse.backends.cpu.modules import is_past_first_kernel, load_optional_pass
from autosparse.hardware.threads import current_limit
from autosparse.ops.structural import Kinds, kinds_of
from autosparse.runtime import worker
from autosparse.runtime.pool import Code
from autosparse.schedule.workload import Workload

# In entries: what NumPy packs in less than a millisecond, and in about the time that compiling takes.
_SMALL, _LARGE = 1 << 14, 1 << 22


@dataclass(frozen=True)
class Passes:
    load: Callable[[Callable[..., Any], Kinds], Code]
    threads: int
    tasks: int
    beside_torch: bool = False
    follows_limits: bool = False

    def beside(self, torch: bool) -> "Passes":
        return replace(self, beside_torch=True) if torch else self

    def __call__(self, function: Callable[..., Any], tasks: int, *args: Any) -> int:
        given = [a if isinstance(a, np.ndarray) else int(a) for a in args if a is not None]
        threads = min(self.threads, tasks, current_limit() if self.follows_limits else tasks)
        return self.load(function, kinds_of(args)).run(self.beside_torch, tasks, threads, *given)


def optional_passes(threads: int, *, may_compile: bool = True) -> Passes:
    """Return a launcher for a caller that falls back on NumPy or SciPy when it raises `CompileError`."""
    return Passes(partial(load_optional_pass, may_compile), threads, threads)


def packing_passes(workload: Workload) -> Passes | None:
    """Return the launcher that packs a matrix, unless it is small.

    A process's first product takes the passes that are in the cache, and waits for others only if that pays.
    """
    entries = workload.pattern.nnz
    if entries < _SMALL:
        return None
    threads = min(
        workload.threads, entries // _SMALL, current_limit() if workload.follows_limits else entries
    )
    return optional_passes(
        threads, may_compile=entries >= _LARGE or worker.is_worker or is_past_first_kernel()
    )
