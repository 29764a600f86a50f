"""What users call: an operator prepared for one matrix."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np

from autosparse.errors import InputError, InputTypeError
from autosparse.runtime.arrays import aligned_empty, as_numpy, for_reading, is_torch, torch_to_numpy
from autosparse.runtime.program import Program
from autosparse.schedule.plan import Plan
from autosparse.schedule.words import describe

Origin = Literal["measured", "predicted", "default"]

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
        large = np.prod(self.output_shape) * self.dtype.itemsize >= _ALIGN_FROM
        self._new_output = partial(aligned_empty if large else np.empty, self.output_shape, self.dtype)

    def __call__(self, X: Any, out: Any = None) -> Any:
        """Small kernels take microseconds, so the usual cases call as few functions as they can."""
        torch = None if type(X) is np.ndarray else sys.modules.get("torch")
        if in_torch := torch is not None and isinstance(X, torch.Tensor):
            dense = torch_to_numpy("X", X)
        else:
            dense = X if type(X) is np.ndarray else as_numpy("X", X)
        if dense.shape != self.input_shape or dense.dtype != self.dtype or not dense.flags.carray:
            dense = self._conformed(dense)
        if out is None:
            target = self._new_output()
        else:
            target = out if type(out) is np.ndarray else _as_target(out)
            fits = target.shape == self.output_shape and target.dtype == self.dtype and target.flags.carray
            if not fits or np.may_share_memory(dense, target):
                self._check_target(target)
                target[...] = self(dense)
                return out
        if self._program(dense, target, in_torch):
            self._exact(dense, target, in_torch)
        if out is not None:
            return out
        return torch.from_numpy(target) if torch and in_torch else target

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

    def _check_target(self, out: np.ndarray) -> None:
        if out.shape != self.output_shape:
            raise InputError(f"out must have shape {self.output_shape}, got {out.shape}")
        if out.dtype != self.dtype:
            raise InputTypeError(f"out must be {self.dtype}, got {out.dtype}")
        if not out.flags.writeable:
            raise InputError("out is read-only")

    def __repr__(self) -> str:
        shapes = f"{self.input_shape} -> {self.output_shape}"
        return f"<Kernel {self.op} {self.dtype} {shapes}, {self.origin}: {describe(self.config)}>"


def _as_target(out: Any) -> np.ndarray:
    if is_torch(out):
        target = torch_to_numpy("out", out)
        sys.modules["torch"].autograd.graph.increment_version(out)  # autograd may have saved it
        return target
    if not isinstance(out, np.ndarray):
        raise InputTypeError(f"out must be a NumPy array or a torch tensor, got {type(out).__name__}")
    return as_numpy("out", out)
