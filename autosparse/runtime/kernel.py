"""What users call: an operator prepared for one matrix."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Literal, NoReturn

import numpy as np

from autosparse.errors import InputError, InputTypeError
from autosparse.runtime.arrays import aligned_empty, as_numpy, for_reading
from autosparse.runtime.program import Program
from autosparse.runtime.torch_tensors import is_torch, plain_address
from autosparse.schedule.plan import Plan
from autosparse.schedule.words import describe

Origin = Literal["measured", "default"]

_ALIGN_FROM = 1 << 16  # bytes; a smaller result is written sooner than it is aligned


class Kernel:
    """`k(X)` gives the result, as NumPy or torch like X, and `k(X, out=Y)` writes it to Y.

    Any number of threads may call one kernel at the same time.
    """

    def __init__(self, plan: Plan, origin: Origin, program: Program, exact: Callable[[], Program]) -> None:
        """`exact` builds a program without padding, for the rare call that needs one."""
        workload = plan.workload
        self.config, self.origin = plan.config, origin
        self.op, self.dtype = workload.op.name, workload.dtype
        self.input_shape, self.output_shape = workload.input_shape, workload.output_shape
        self._program, self._build_exact = program, exact
        self._dtype_name = self.dtype.name  # which NumPy works out anew each time
        large = np.prod(self.output_shape) * self.dtype.itemsize >= _ALIGN_FROM
        self._new_output = partial(aligned_empty if large else np.empty, self.output_shape, self.dtype)

    def __call__(self, X: Any, out: Any = None) -> Any:
        """Small kernels take microseconds, so operands that fit as they are go straight through."""
        if type(X) is not np.ndarray:
            return self._call_in_torch(X, out) if is_torch(X) else self._call_converted(X, out, False)
        if X.shape != self.input_shape or X.dtype != self.dtype or not X.flags.carray:
            return self._call_converted(X, out, False)
        if out is None:
            out = self._new_output()
        elif not self._can_write_to(out, X):
            return self._call_converted(X, out, False)
        if self._program(X, out):
            self._exact(X, out)
        return out

    def _call_in_torch(self, X: Any, out: Any) -> Any:
        torch = sys.modules["torch"]
        source = self._address_in_torch(torch, X, self.input_shape)
        target = out is not None and self._address_in_torch(torch, out, self.output_shape)
        if source and out is None:
            result = self._new_output()
        elif source and target and (source + X.nbytes <= target or target + out.nbytes <= source):
            result = out
            torch.autograd.graph.increment_version(out)  # autograd may have saved it
        else:
            result = self._call_converted(X, out, True)
            return torch.from_numpy(result) if out is None else out
        if self._program(X, result, True):
            self._exact(X, result, True)
        return torch.from_numpy(result) if out is None else out

    def _address_in_torch(self, torch: Any, tensor: Any, shape: tuple[int, ...]) -> int:
        """0 unless a kernel can use the tensor as it is."""
        address = plain_address(torch, tensor)
        fits = address and tensor.dtype is getattr(torch, self._dtype_name) and tensor.shape == shape
        return address if fits and tensor.is_contiguous() else 0

    def _call_converted(self, X: Any, out: Any, beside_torch: bool) -> Any:
        dense = self._conformed(as_numpy("X", X))
        target = None if out is None else self._as_target(out)
        result = target if target is not None and self._can_write_to(target, dense) else self._new_output()
        if self._program(dense, result, beside_torch):
            self._exact(dense, result, beside_torch)
        if target is not None and result is not target:
            target[...] = result
        return result if out is None else out

    def _can_write_to(self, out: Any, dense: np.ndarray) -> bool:
        fits = type(out) is np.ndarray and out.shape == self.output_shape and out.dtype == self.dtype
        return fits and out.flags.carray and not np.may_share_memory(dense, out)

    @cached_property
    def _exact(self) -> Program:
        return self._build_exact()

    def _conformed(self, dense: np.ndarray) -> np.ndarray:
        if dense.shape != self.input_shape:
            raise InputError(f"X must have shape {self.input_shape} for this {self.op}, got {dense.shape}")
        if not np.can_cast(dense.dtype, self.dtype):
            raise InputTypeError(
                f"X must be {self.dtype} for this kernel, got {dense.dtype}: "
                "convert X, or give dtype= to tune or compile"
            )
        return for_reading(dense, self.dtype)

    def _as_target(self, out: Any) -> np.ndarray:
        if not isinstance(out, np.ndarray) and not is_torch(out):
            raise InputTypeError(f"out must be a NumPy array or a torch tensor, got {type(out).__name__}")
        target = as_numpy("out", out)
        if target.shape != self.output_shape:
            raise InputError(f"out must have shape {self.output_shape}, got {target.shape}")
        if target.dtype != self.dtype:
            raise InputTypeError(f"out must be {self.dtype}, got {target.dtype}")
        if not target.flags.writeable:
            raise InputError("out is read-only")
        if is_torch(out):
            sys.modules["torch"].autograd.graph.increment_version(out)
        return target

    def __reduce__(self) -> NoReturn:
        raise InputTypeError("a kernel is machine code for one process: pickle the matrix, and compile again")

    def __repr__(self) -> str:
        shapes = f"{self.input_shape} -> {self.output_shape}"
        return f"<Kernel {self.op} {self.dtype} {shapes}, {self.origin}: {describe(self.config)}>"
