"""Products that run on a caller's own CSR arrays, and so follow every change to them."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from autosparse.backends.cpu.arguments import arguments_for, shape_numbers, task_count
from autosparse.backends.cpu.layout import pack_pattern
from autosparse.backends.cpu.modules import load_code
from autosparse.backends.cpu.plan import CpuPlan
from autosparse.dtypes import name_of
from autosparse.knobs import Config
from autosparse.ops.formulas import Shape
from autosparse.ops.terms import VALUE
from autosparse.runtime.arrays import allocator, for_kernel
from autosparse.runtime.launch import Launch
from autosparse.schedule.pin import Pin
from autosparse.schedule.workload import Workload

# The configs that move no entry.
IN_PLACE = Pin("csr", {"order": "natural", "panel_kib": 0, "pack": False, "index_bits": 32, "split": "work"})

_CALLERS = ("pointers", "indices", VALUE.name)  # the kernel's last arguments before its operand


class InPlaceProduct:
    """Multiplies any valid CSR matrix of the workload's shape. Its pattern only balances the threads."""

    def __init__(self, workload: Workload, config: Config, index_dtype: np.dtype) -> None:
        plan = CpuPlan.of(workload, config)
        spec = replace(plan.spec, index_dtype=name_of(index_dtype), pointer_dtype=name_of(index_dtype))
        self._dtype, self._index_dtype = workload.dtype, index_dtype
        self._prepared = functools.lru_cache(256)(
            functools.partial(_prepare, workload, replace(plan, spec=spec))
        )

    def __call__(
        self, indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, X: np.ndarray
    ) -> np.ndarray:
        launch, new_output = self._prepared(X.shape)
        index, dtype = self._index_dtype, self._dtype
        arrays = (
            for_kernel(indptr, index),
            for_kernel(indices, index),
            for_kernel(data, dtype),
            for_kernel(X, dtype),
        )
        launch.run(arrays, out := new_output())
        return out


def _prepare(workload: Workload, plan: CpuPlan, shape: Shape) -> tuple[Launch, Any]:
    layout = pack_pattern(workload.pattern, plan.layout_options)
    numbers = shape_numbers(workload, plan, {workload.op.operands[0].name: shape})
    own = [
        a for name, a in arguments_for(workload, plan, layout, None, numbers).items() if name not in _CALLERS
    ]
    launch = Launch(load_code(plan.spec), task_count(plan, layout, numbers), plan.config["threads"], own)
    return launch, allocator((workload.pattern.shape[0], *shape[1:]), workload.dtype)
