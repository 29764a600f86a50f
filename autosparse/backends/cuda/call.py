"""A CUDA program as callers meet it: it takes their arrays as they come, and makes the result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autosparse.backends.cuda.program import CudaProgram
from autosparse.errors import InputError
from autosparse.runtime.arrays import as_target, require_fit
from autosparse.runtime.gpu_arrays import (
    DriverArray,
    GpuArray,
    LibraryArray,
    as_array,
    first_on_gpu,
    on_gpu,
)
from autosparse.runtime.operands import Operands
from autosparse.runtime.torch_tensors import numpy_to_torch
from autosparse.schedule.workload import Workload

MakeProgram = Callable[[GpuArray, bool], CudaProgram]  # from an array to allocate like, and whether all align


class GpuCall:
    """A call for inputs of fixed types. The result is on the GPU if any input is.

    The inputs are the operands, and before them the values if `operands.types` lists those.
    """

    def __init__(self, make: MakeProgram, workload: Workload, operands: Operands, dtype: np.dtype) -> None:
        precision = workload.precision
        self._make, self._device, self._dtype, self._written = (
            make,
            workload.gpu.ordinal,
            dtype,
            precision.result,
        )
        self._shape, self._in_torch = operands.result_shape, operands.in_torch
        self._read = dict.fromkeys(operands.types, precision.operands)
        if len(operands.types) > len(workload.op.operands):
            self._read[next(iter(operands.types))] = precision.values
        self._can_be_direct = dtype == self._written and all(
            issubclass(type.cls, LibraryArray) and type.dtype == self._read[label]
            for label, type in operands.types.items()
        )
        self._programs: dict[bool, CudaProgram] = {}
        self._direct: _DirectCall | None = None

    def run(self, operands: Sequence[Any], out: Any, passed: Sequence[int] = ()) -> Any:
        """Run the program on these inputs, with the addresses of any arrays that it is `passed`."""
        if self._direct is not None and (result := self._direct.run(operands, out, passed)) is not None:
            return result
        return self._run_converted(operands, out, passed)

    def _run_converted(self, inputs: Sequence[Any], out: Any, passed: Sequence[int]) -> Any:
        """Run on any arrays. Those on the host are copied to the GPU, and their result is copied back."""
        given = {label: as_array(label, array) for label, array in zip(self._read, inputs, strict=True)}
        target = None if out is None else self._as_target(out)
        like = first_on_gpu(given | {"out": target}) or DriverArray(self._device)
        if like.device != self._device:
            raise InputError(f"this kernel is for cuda:{self._device}, got arrays on cuda:{like.device}")
        arrays = [_for_kernel(array, self._read[label], like) for label, array in given.items()]
        result: Any = target if self._can_write_to(target, arrays) else like.empty(self._shape, self._written)
        if result.nbytes:
            aligned = all(array.is_aligned for array in (*arrays, result))
            if aligned not in self._programs:
                self._programs[aligned] = self._make(like, aligned)
            program = self._programs[aligned]
            program.run(arrays, result, program.new_scratch(like), passed)
            if aligned and arrays and self._can_be_direct:
                self._direct = _DirectCall(program, result)
        return self._deliver(result, target, out)

    def _as_target(self, out: Any) -> Any:
        if not on_gpu(out):
            return as_target(out, self._shape, self._dtype)
        require_fit(target := as_array("out", out), self._shape, self._dtype)
        return target

    def _can_write_to(self, target: Any, arrays: Sequence[GpuArray]) -> bool:
        if not isinstance(target, LibraryArray) or not target.is_contiguous or target.dtype != self._written:
            return False
        return not any(target.address - a.nbytes < a.address < target.address + target.nbytes for a in arrays)

    def _deliver(self, result: GpuArray, target: Any, out: Any) -> Any:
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


def _for_kernel(array: GpuArray | np.ndarray, dtype: np.dtype, like: GpuArray) -> GpuArray:
    if isinstance(array, GpuArray):
        return array.converted(dtype)
    return like.upload(array.astype(dtype, copy=False))


class _DirectCall:
    """The quick way, for one library's arrays that the kernel can use as they are. It wraps none of them."""

    def __init__(self, program: CudaProgram, result: LibraryArray) -> None:
        """`result` is that of an earlier call."""
        self._program, self._library, self._device = program, type(result), result.device
        self._shape, self._nbytes, self._dtype = result.shape, result.nbytes, result.owner.dtype
        self._scratch_dtype = result.native_dtype(program.scratch_dtype)
        self._current_stream = result.stream_getter()

    def run(self, operands: Sequence[Any], out: Any, passed: Sequence[int]) -> Any:
        """Return None, having done nothing, if an array needs converting or checking."""
        library, program, like = self._library, self._program, operands[0]
        addresses = list(map(library.plain_address, operands))
        if not all(addresses):
            return None
        if out is None:
            result = library.new(like, self._shape, self._dtype)
            target = library.address_of(result)
        elif target := self._address_to_write(out, operands, addresses):
            result = out
            library.mark_written(out)
        else:
            return None
        scratch_address = 0
        if program.scratch_shape:
            scratch = library.new(like, program.scratch_shape, self._scratch_dtype)
            scratch_address = library.address_of(scratch)
        program.launch(self._current_stream(), [*addresses, target, scratch_address, *passed])
        return result

    def _address_to_write(self, out: Any, operands: Sequence[Any], addresses: list[int]) -> int:
        library = self._library
        target = library.plain_address(out)
        if not target or out.shape != self._shape or out.dtype != self._dtype:
            return 0
        for operand, address in zip(operands, addresses, strict=True):
            if target - operand.nbytes < address < target + self._nbytes:
                return 0
        return target if library.device_of(out) == self._device else 0
