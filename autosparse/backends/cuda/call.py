"""A CUDA program as callers meet it, for operands of one shape and dtype."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from autosparse.backends.cuda.program import CudaProgram, Packed
from autosparse.errors import InputError
from autosparse.ops.formulas import Shape
from autosparse.runtime.arrays import as_target, require_fit
from autosparse.runtime.gpu_arrays import GpuArray, LibraryArray, OwnArray, as_array, common_home, on_gpu
from autosparse.runtime.torch_tensors import numpy_to_torch


class GpuCall:
    """The result is on the GPU if an operand or the values are. Arrays on the host are copied there."""

    def __init__(
        self,
        packed: Packed,
        values: GpuArray | None,
        shapes: Mapping[str, Shape],
        result: tuple[Shape, np.dtype],
        in_torch: bool,
    ) -> None:
        """`in_torch` says whether a result on the host is a torch tensor."""
        self._names, (self._shape, self._dtype), self._in_torch = list(shapes), result, in_torch
        self._read, self._device = packed.workload.dtype, packed.workload.gpu.ordinal
        self._values = values if isinstance(values, LibraryArray) else None
        self._program: Callable[..., CudaProgram] = functools.cache(
            functools.partial(packed.program, shapes, values)
        )
        self.run = GpuCall._run

    def _run(self, operands: Sequence[Any], out: Any) -> Any:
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
        result: Any = target if self._can_write_to(target, arrays) else home.empty(self._shape, self._read)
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
        if not isinstance(target, LibraryArray) or not target.is_contiguous or target.dtype != self._read:
            return False
        return not any(target.address - a.nbytes < a.address < target.address + target.nbytes for a in arrays)
