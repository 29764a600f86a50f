"""From a GPU config to something that runs."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from autosparse.backends.cuda import nvcc
from autosparse.backends.cuda.call import GpuCall
from autosparse.backends.cuda.modules import load_task
from autosparse.backends.cuda.program import Packed
from autosparse.knobs import Config
from autosparse.runtime.gpu_arrays import GpuArray
from autosparse.runtime.operands import Operands
from autosparse.runtime.torch_tensors import is_torch
from autosparse.schedule.workload import Workload


class GpuRecipe:
    """A packed pattern, which lacks only the values."""

    def __init__(self, workload: Workload, config: Config) -> None:
        nvcc.find()
        self.workload, self.packed = workload, Packed(load_task, workload, config)

    def filled(self, values: Any) -> GpuFilled:
        return GpuFilled(self.packed, values)


class GpuFilled:
    def __init__(self, packed: Packed, values: Any) -> None:
        self._packed, self._given = packed, values

    @cached_property
    def _values(self) -> GpuArray | None:
        return self._packed.on_gpu(self._given)

    def call(self, operands: Operands, dtype: np.dtype, in_torch: bool) -> GpuCall:
        """`dtype` is the one that the caller gets."""
        result = operands.result_shape(self._packed.workload), dtype
        in_torch = any(map(is_torch, operands.given.values())) if operands.given else in_torch
        return GpuCall(self._packed, self._values, operands.shapes, result, in_torch)
