"""A program as callers meet it: it takes their arrays as they come, and makes the result."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from autosparse.concurrency.lazy import cached_property
from autosparse.dtypes import name_of
from autosparse.runtime.arrays import allocator, as_operand, as_target, for_kernel
from autosparse.runtime.launch import Program
from autosparse.runtime.operands import ArrayType
from autosparse.runtime.torch_tensors import numpy_to_torch, plain_address


class Call(Protocol):
    """A kernel that has been prepared for operands of certain types."""

    def run(self, operands: Sequence[Any], out: Any) -> Any:
        """Return the result, which is written to `out` unless that is None."""


def host_call(
    program: Program,
    exact: Callable[[], Program],
    types: Mapping[str, ArrayType],
    shape: tuple[int, ...],
    dtypes: tuple[np.dtype, np.dtype, np.dtype],
    in_torch: bool,
) -> Call:
    """Return the quickest call of a CPU program that serves operands of these types.

    `exact` builds a program without padding, for the rare call that needs one. `dtypes` are those that the
    program reads and writes, and that the caller gets.
    """
    cls: Any = _ConvertingCall
    dtype = dtypes[0]
    fits = len({*dtypes, *(type.dtype for type in types.values())}) == 1 and name_of(dtype) != "bfloat16"
    if fits and not in_torch:
        cls = _NumpyCall
    elif fits and dtype.kind != "c":
        cls = _TorchCall  # torch may have left a complex tensor to be conjugated
    return cls(program, exact, list(types), shape, dtypes, in_torch)


class _ConvertingCall:
    """Takes any arrays. Its subclasses pass straight on those that fit, since a small kernel takes 1 us."""

    def __init__(
        self,
        program: Program,
        exact: Callable[[], Program],
        labels: list[str],
        shape: tuple[int, ...],
        dtypes: tuple[np.dtype, np.dtype, np.dtype],
        in_torch: bool,
    ) -> None:
        self._program, self._build_exact, self._labels = program, exact, labels
        self._read, self._written, self._dtype = dtypes
        self._shape, self._in_torch = shape, in_torch
        self._new_output = allocator(shape, self._written)

    def run(self, operands: Sequence[Any], out: Any) -> Any:
        pairs = zip(self._labels, operands, strict=True)
        arrays = [for_kernel(as_operand(label, operand), self._read) for label, operand in pairs]
        target = None if out is None else as_target(out, self._shape, self._dtype)
        direct = self._written == self._dtype and self._can_write_to(target, arrays)
        result = target if direct and target is not None else self._new_output()
        if self._program(arrays, raw := for_kernel(result, self._written), self._in_torch):
            self._exact(arrays, raw, self._in_torch)
        with np.errstate(over="ignore"):
            if target is None:
                result = result.astype(self._dtype, copy=False)
                return numpy_to_torch(result) if self._in_torch else result
            if result is not target:
                target[...] = result
        return out

    def _can_write_to(self, out: Any, operands: Sequence[np.ndarray]) -> bool:
        if type(out) is not np.ndarray or out.shape != self._shape or out.dtype != self._dtype:
            return False
        for operand in operands:
            if np.may_share_memory(operand, out):
                return False
        return out.flags.carray

    @cached_property
    def _exact(self) -> Program:
        return self._build_exact()


class _NumpyCall(_ConvertingCall):
    def run(self, operands: Sequence[Any], out: Any) -> Any:
        for operand in operands:
            if not operand.flags.carray:
                return super().run(operands, out)
        if out is None:
            out = self._new_output()
        elif not self._can_write_to(out, operands):
            return super().run(operands, out)
        if self._program(operands, out):
            self._exact(operands, out)
        return out


class _TorchCall(_ConvertingCall):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._torch = sys.modules["torch"]
        self._torch_dtype = getattr(self._torch, name_of(self._dtype))

    def run(self, operands: Sequence[Any], out: Any) -> Any:
        torch, target = self._torch, 0
        if out is not None:
            target = plain_address(torch, out)
            if not (
                target and out.dtype is self._torch_dtype and out.shape == self._shape and out.is_contiguous()
            ):
                return super().run(operands, out)
        arrays: list[Any] = []
        for operand in operands:
            if type(operand) is np.ndarray and operand.flags.carray and not target:
                arrays.append(operand)
                continue
            source = plain_address(torch, operand)
            overlaps = target and target - operand.nbytes < source < target + out.nbytes
            if not source or overlaps or not operand.is_contiguous():
                return super().run(operands, out)
            arrays.append((source, 0))  # a kernel reads no operand's length
        result = self._new_output() if out is None else (target, 0)
        if self._program(arrays, result, True):
            self._exact(arrays, result, True)
        if out is None:
            return torch.from_numpy(result)
        torch.autograd.graph.increment_version(out)  # autograd may have saved it
        return out
