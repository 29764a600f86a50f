"""What users call: an operator prepared for one matrix."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np

from autosparse.errors import InputError, InputTypeError
from autosparse.runtime.arrays import aligned_empty, as_numpy, for_reading, is_torch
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
        plain = type(X) is np.ndarray
        dense = X if plain else as_numpy("X", X)
        if dense.shape != self.input_shape or dense.dtype != self.dtype or not dense.flags.carray:
            dense = self._conformed(dense)
        if out is None:
            result = self._new_output()
            self._compute(dense, result)
            return result if plain or not is_torch(X) else sys.modules["torch"].from_numpy(result)
        target = out if type(out) is np.ndarray else self._as_target(out)
        if target.shape != self.output_shape or target.dtype != self.dtype:
            raise self._unfit(target)
        if target.flags.carray and not np.may_share_memory(dense, target):
            self._compute(dense, target)
        elif target.flags.writeable:
            target[...] = self(dense)
        else:
            raise InputError("out is read-only")
        return out

    def _compute(self, dense: np.ndarray, out: np.ndarray) -> None:
        if self._program(dense, out):
            self._exact(dense, out)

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

    @staticmethod
    def _as_target(out: Any) -> np.ndarray:
        if is_torch(out):
            target = as_numpy("out", out)
            sys.modules["torch"].autograd.graph.increment_version(out)  # autograd may have saved it
            return target
        if not isinstance(out, np.ndarray):
            raise InputTypeError(f"out must be a NumPy array or a torch tensor, got {type(out).__name__}")
        return as_numpy("out", out)

    def _unfit(self, out: np.ndarray) -> Exception:
        if out.shape != self.output_shape:
            return InputError(f"out must have shape {self.output_shape}, got {out.shape}")
        return InputTypeError(f"out must be {self.dtype}, got {out.dtype}")

    def __repr__(self) -> str:
        shapes = f"{self.input_shape} -> {self.output_shape}"
        return f"<Kernel {self.op} {self.dtype} {shapes}, {self.origin}: {describe(self.config)}>"
