"""Machine code joined to a packed matrix and to its operands' shapes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from autosparse.backends.cpu.arguments import Scratch, arguments_for, shape_numbers, task_count
from autosparse.backends.cpu.layout import CpuLayout
from autosparse.backends.cpu.plan import CpuPlan
from autosparse.ops.formulas import Shape
from autosparse.runtime import shutdown
from autosparse.runtime.arrays import CACHE_LINE, address_of, aligned_empty
from autosparse.runtime.pool import Pool
from autosparse.schedule.workload import Workload

_REALIGN_FROM_READS, _REALIGN_UP_TO_BYTES = 20, 16 << 20


class Program(Protocol):
    def __call__(self, operands: Sequence[Any], out: Any, beside_torch: bool = False) -> object:
        """Takes NumPy or torch arrays that are known to fit. True if padding may have caused a NaN."""


@dataclass(frozen=True)
class Code:
    """A loaded kernel. `Spec.arguments` lists what it takes."""

    pool: Pool
    task: Any
    merge: Callable[..., None] | None


class Binding(threading.local):
    """Each calling thread has its own scratch arrays, and so runs `__init__` for itself."""

    def __init__(
        self,
        code: Code,
        workload: Workload,
        plan: CpuPlan,
        layout: CpuLayout,
        values: np.ndarray | None,
        shapes: Mapping[str, Shape],
    ) -> None:
        from tvm_ffi import from_dlpack

        threads, numbers = plan.config["threads"], shape_numbers(workload, plan, shapes)
        given = arguments_for(workload, plan, layout, values, numbers).values()
        arguments = [from_dlpack(a.new() if isinstance(a, Scratch) else np.asarray(a)) for a in given]
        tasks = task_count(plan, layout, numbers)
        team = max(1, min(threads, tasks))
        runs = [partial(run, code.task, tasks, team, *arguments) for run in code.pool.launchers]
        merge = code.merge and partial(code.merge, from_dlpack(layout.spare_rows), arguments[-1])
        realigns = plan.may_realign and _repays_a_copy(workload, plan)
        self._steps = (realigns and _Realigner(code.pool, workload, threads), runs, merge)

    @shutdown.calls_kernels
    def call(self, operands: Sequence[Any], out: Any, beside_torch: bool = False) -> int:
        if shutdown.exiting_thread:
            shutdown.park()
        realign, runs, merge = self._steps
        suspect = runs[beside_torch](*(realign(operands[0], beside_torch) if realign else operands), out)
        if merge:
            merge(out)
        return suspect


def _repays_a_copy(workload: Workload, plan: CpuPlan) -> bool:
    """Whether a dense operand that is off the cache lines is read often enough to be worth moving."""
    columns, spec = workload.pattern.shape[1], plan.spec
    reads_per_row = workload.pattern.nnz / spec.format.height / max(columns, 1)
    size = columns * spec.iteration.size * np.dtype(spec.arithmetic).itemsize
    return reads_per_row >= _REALIGN_FROM_READS and 0 < size <= _REALIGN_UP_TO_BYTES


class _Realigner:
    """Moves a dense operand onto cache lines. NumPy's large arrays start 16 bytes after one."""

    def __init__(self, pool: Pool, workload: Workload, threads: int) -> None:
        self._pool, self._threads = pool, threads
        [shape] = workload.operand_shapes.values()
        self._copy = aligned_empty(shape, workload.dtype)  # untouched until needed
        self._address = address_of(self._copy)

    def __call__(self, dense: Any, beside_torch: bool) -> tuple[Any]:
        source = address_of(dense) if isinstance(dense, np.ndarray) else dense.data_ptr()
        if source % CACHE_LINE == 0:
            return (dense,)
        self._pool.copy(self._address, source, dense.nbytes, self._threads, beside_torch)
        return (self._copy,)
