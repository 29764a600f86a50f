"""A CUDA program as callers meet it, for operands of one shape and dtype."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autosparse.errors import InputError
from autosparse.runtime.arrays import as_target, require_fit
from autosparse.runtime.gpu_arrays import GpuArray, LibraryArray, OwnArray, as_array, common_home, on_gpu
from autosparse.runtime.operands import Operands
from autosparse.runtime.torch_tensors import numpy_to_torch
from autosparse.schedule.workload import Workload


class GpuCall:
    """The result is on the GPU if an operand or the values are. Arrays on the host are copied there."""

    def __init__(
        self,
        program: Callable[..., Any],
        workload: Workload,
        values: GpuArray | None,
        operands: Operands,
        dtype: np.dtype,
    ) -> None:
        """`program(aligned=...)` gives the `CudaProgram` for arrays that are aligned, or are not."""
        self._program, self._device = program, workload.gpu.ordinal
        self._names, self._shape, self._in_torch = (
            list(operands.types),
            operands.result_shape,
            operands.in_torch,
        )
        self._read, self._written, self._dtype = workload.precision.operands, workload.precision.result, dtype
        self._values = values if isinstance(values, LibraryArray) else None

    def run(self, operands: Sequence[Any], out: Any) -> Any:
        given = {name: as_array(name, operand) for name, operand in zip(self._names, operands, strict=True)}
        target = None if out is None else self._as_target(out)
        home = common_home(given | {"the values": self._values, "out": target}) or OwnArray(self._device)
        if home.device != self._device:
            raise InputError(f"this kernel is for cuda:{self._device}, got arrays on cuda:{home.device}")
        arrays = [
            a.converted(self._read)
            if isinstance(a, GpuArray)
            else home.upload(a.astype(self._read, copy=False))
            for a in given.values()
        ]
        result: Any = target if self._can_write_to(target, arrays) else home.empty(self._shape, self._written)
        program = self._program(aligned=all(a.is_aligned for a in (*arrays, result, self._values or result)))
        program.run(arrays, result, program.new_spare(home))
        if isinstance(target, LibraryArray):
            target.assign(result)
        elif target is not None:
            target[...] = result.to_numpy()
        elif isinstance(result, LibraryArray):
            return result.converted(self._dtype).owner
        else:
            array = result.to_numpy().astype(self._dtype, copy=False)
            return numpy_to_torch(array) if self._in_torch else array
        return out

    def _as_target(self, out: Any) -> Any:
        if not on_gpu(out):
            return as_target(out, self._shape, self._dtype)
        require_fit(target := as_array("out", out), self._shape, self._dtype)
        return target

    def _can_write_to(self, target: Any, arrays: Sequence[GpuArray]) -> bool:
        if not isinstance(target, LibraryArray) or not target.is_contiguous or target.dtype != self._written:
            return False
        return not any(target.address - a.nbytes < a.address < target.address + target.nbytes for a in arrays)
