"""A program as callers meet it, for operands of one kind, shape and dtype."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np

from autosparse.backends.cpu.program import Program
from autosparse.dtypes import name_of
from autosparse.runtime.arrays import allocator, as_operand, as_target, for_kernel
from autosparse.runtime.gpu_arrays import as_array
from autosparse.runtime.torch_tensors import is_torch, numpy_to_torch, plain_address

_MAX_KEPT = 64

_kind = attrgetter("__class__", "shape", "dtype", "device")


def keep(kept: dict[Any, Any], key: object, value: Any) -> Any:
    """Add to a cache that shapes which keep changing must not fill."""
    if len(kept) >= _MAX_KEPT:
        kept.clear()
    kept[key] = value
    return value


class Calls:
    """An operator's calls on one matrix. `prepare` makes one for each new kind, shape, dtype and device."""

    def __init__(self, names: Sequence[str], prepare: Callable[[Sequence[Any]], Any]) -> None:
        self._names, self._prepare = names, prepare
        self._kept: dict[tuple[Any, ...], Any] = {}

    def run(self, operands: Sequence[Any], out: Any) -> Any:
        try:
            call = self._kept.get((*map(_kind, operands),))
        except (AttributeError, TypeError):  # such as a list
            call = None
        if call is None:
            named = itertools.zip_longest(self._names[: len(operands)], operands, fillvalue="an operand")
            operands = [x if is_torch(x) else as_array(name, x) for name, x in named]
            kinds = (*map(_kind, operands),)
            call = self._kept.get(kinds) or keep(self._kept, kinds, self._prepare(operands))
        return call.run(call, operands, out)


class Call:
    """Small kernels take microseconds, so operands that fit as they are go straight through."""

    def __init__(
        self,
        program: Program,
        exact: Callable[[], Program],
        operands: dict[str, Any],
        shape: tuple[int, ...],
        dtypes: tuple[np.dtype, np.dtype, np.dtype],
        in_torch: bool,
    ) -> None:
        """`exact` builds a program without padding, for the rare call that needs one.

        The dtypes are those that the program reads and writes, and that the caller gets. The result is a
        torch tensor if an operand is or, where there are none, if `in_torch`.
        """
        self._program, self._build_exact, self._names, self._shape = program, exact, list(operands), shape
        self._read, self._written, self._dtype = dtypes
        self._new_output = allocator(shape, self._written)
        self._in_torch = any(map(is_torch, operands.values())) if operands else in_torch
        alike = len(set(dtypes)) == 1 and (name := name_of(self._dtype)) != "bfloat16"
        real = self._dtype.kind != "c"  # torch may have left a complex tensor to be conjugated
        self._torch_dtype = alike and real and self._in_torch and getattr(sys.modules["torch"], name)
        self.run: Callable[[Call, Sequence[Any], Any], Any] = Call._converted
        if alike and not self._in_torch and all(x.dtype == self._dtype for x in operands.values()):
            self.run = Call._in_numpy
        elif self._torch_dtype and all(x.dtype is self._torch_dtype for x in operands.values()):
            self.run = Call._with_torch

    def _in_numpy(self, operands: Sequence[Any], out: Any) -> Any:
        for operand in operands:
            if not operand.flags.carray:
                return self._converted(operands, out)
        if out is None:
            out = self._new_output()
        elif not self._can_write_to(out, operands):
            return self._converted(operands, out)
        if self._program(operands, out):
            self._exact(operands, out)
        return out

    def _with_torch(self, operands: Sequence[Any], out: Any) -> Any:
        torch, target = sys.modules["torch"], 0
        if out is not None:
            target = plain_address(torch, out)
            if not (
                target and out.dtype is self._torch_dtype and out.shape == self._shape and out.is_contiguous()
            ):
                return self._converted(operands, out)
        for operand in operands:
            source = plain_address(torch, operand)
            overlaps = target and target - operand.nbytes < source < target + out.nbytes
            if not source or overlaps or not operand.is_contiguous():
                return self._converted(operands, out)
        result = self._new_output() if out is None else out
        if self._program(operands, result, True):
            self._exact(operands, result, True)
        if out is None:
            return torch.from_numpy(result)
        torch.autograd.graph.increment_version(out)  # autograd may have saved it
        return out

    def _converted(self, operands: Sequence[Any], out: Any) -> Any:
        arrays = [
            for_kernel(as_operand(*pair), self._read) for pair in zip(self._names, operands, strict=True)
        ]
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
