"""Machine code joined to a packed matrix."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from autosparse.formats.layout import Layout
from autosparse.runtime.arrays import aligned_empty, for_reading
from autosparse.schedule.plan import Plan


@dataclass(frozen=True)
class Code:
    """A loaded kernel. codegen/cpu/kernel.py describes the arguments."""

    run: Callable[..., int]  # the pool's
    task: Any
    merge: Callable[..., None] | None


class Program(threading.local):
    """Runs a kernel on arrays that are already known to fit it. Each calling thread has its own scratch."""

    def __init__(self, plan: Plan, code: Code, arrays: list[np.ndarray], spare_rows: np.ndarray) -> None:
        from tvm_ffi import from_dlpack

        spec, dtype, threads = plan.spec, plan.workload.dtype, plan.config["threads"]
        scratch = []
        if spec.pack:
            scratch.append(aligned_empty((threads, plan.panel_columns, spec.packed_stride), dtype))
        if spec.spare_rows:
            scratch.append(aligned_empty((len(spare_rows), spec.width), dtype))
        tasks = plan.bands * (len(arrays[0]) - 1)
        self._run, self._merge = code.run, code.merge
        self._launch = (code.task, tasks, min(threads, tasks), *map(from_dlpack, arrays + scratch))
        self._merged = (from_dlpack(spare_rows), self._launch[-1])

    @classmethod
    def of(cls, plan: Plan, code: Code, layout: Layout, sorted_values: np.ndarray) -> Program:
        dtype = plan.workload.dtype
        values = for_reading(layout.fill(sorted_values, dtype), dtype)
        return cls(plan, code, [*layout.arrays(), values], layout.spare_rows)

    def __call__(self, dense: np.ndarray, out: np.ndarray) -> int:
        """Returns 1 if the format pads and the result has a NaN, which the padding may have caused."""
        suspect = self._run(*self._launch, dense, out)
        if self._merge:
            self._merge(*self._merged, out)
        return suspect


def fill_with(value: float) -> Code:
    """Stands in for a kernel where there is nothing to multiply."""
    return Code(run=lambda *arguments: arguments[-1].fill(value), task=None, merge=None)
