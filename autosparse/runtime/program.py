"""Machine code joined to a packed matrix."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from autosparse.formats.layout import Layout
from autosparse.runtime.arrays import CACHE_LINE, address_of, aligned_empty, for_reading
from autosparse.runtime.pool import Pool
from autosparse.schedule.plan import Plan


class Program(Protocol):
    def __call__(self, dense: Any, out: Any, beside_torch: bool = False) -> object:
        """Takes NumPy or torch arrays that are known to fit. True if padding may have caused a NaN."""


@dataclass(frozen=True)
class Code:
    """A loaded kernel. codegen/cpu/kernel.py describes the arguments."""

    pool: Pool
    task: Any
    merge: Callable[..., None] | None

    def bind(self, plan: Plan, layout: Layout, sorted_values: np.ndarray) -> Program:
        dtype = plan.workload.dtype
        values = for_reading(layout.fill(sorted_values, dtype), dtype)
        return _Bound(self, plan, [*layout.arrays(), values], layout.spare_rows).call


class _Bound(threading.local):
    """Each calling thread has its own scratch arrays, and so runs `__init__` for itself."""

    def __init__(self, code: Code, plan: Plan, arrays: list[np.ndarray], spare_rows: np.ndarray) -> None:
        from tvm_ffi import from_dlpack

        spec, dtype, threads = plan.spec, plan.workload.dtype, plan.config["threads"]
        scratch = []
        if spec.pack:
            scratch.append(aligned_empty((threads, plan.panel_columns, spec.packed_stride), dtype))
        if spec.spare_rows:
            scratch.append(aligned_empty((len(spare_rows), spec.width), dtype))
        tasks = plan.bands * (len(arrays[0]) - 1)
        arguments = [from_dlpack(array) for array in arrays + scratch]
        runs = [
            partial(run, code.task, tasks, min(threads, tasks), *arguments) for run in code.pool.launchers
        ]
        merge = code.merge and partial(code.merge, from_dlpack(spare_rows), arguments[-1])
        self._steps = (plan.realigns and _Realigner(code.pool, plan), runs, merge)

    def call(self, dense: Any, out: Any, beside_torch: bool = False) -> int:
        realign, runs, merge = self._steps
        suspect = runs[beside_torch](realign(dense, beside_torch) if realign else dense, out)
        if merge:
            merge(out)
        return suspect


class _Realigner:
    """Moves a dense operand onto cache lines. NumPy's large arrays start 16 bytes after one."""

    def __init__(self, pool: Pool, plan: Plan) -> None:
        self._pool, self._threads = pool, plan.config["threads"]
        self._copy = aligned_empty(plan.workload.input_shape, plan.workload.dtype)  # untouched until needed
        self._address = address_of(self._copy)

    def __call__(self, dense: Any, beside_torch: bool) -> Any:
        source = address_of(dense) if isinstance(dense, np.ndarray) else dense.data_ptr()
        if source % CACHE_LINE == 0:
            return dense
        self._pool.copy(self._address, source, dense.nbytes, self._threads, beside_torch)
        return self._copy
