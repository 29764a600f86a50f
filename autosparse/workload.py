"""A job to find a kernel for: everything that a record in the log is keyed by."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral

import numpy as np
from numpy.typing import DTypeLike

from autosparse.device import Cpu, allowed_threads, device_for
from autosparse.errors import InputError, InputTypeError
from autosparse.features import Features
from autosparse.ops import Operator, operator_named
from autosparse.pattern import Pattern

MAX_THREADS = 256  # the mailboxes in runtime/pool.ll


@dataclass(frozen=True)
class Workload:
    op: Operator
    pattern: Pattern
    feature_shape: tuple[int, ...]
    dtype: np.dtype
    device: Cpu
    threads: int  # allowed; a config may use fewer

    @classmethod
    def of(
        cls,
        op: str,
        pattern: Pattern,
        *,
        dtype: DTypeLike,
        width: int | None = None,
        target: str = "cpu",
        threads: int | None = None,
    ) -> Workload:
        """Check a user's arguments and fill in the machine's."""
        operator = operator_named(op)
        shape = operator.feature_shape(width)
        return cls(operator, pattern, shape, kernel_dtype(dtype), device_for(target), thread_limit(threads))

    @cached_property
    def width(self) -> int:
        return math.prod(self.feature_shape)

    @cached_property
    def features(self) -> Features:
        return Features.of(self.pattern)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.pattern.shape[1], *self.feature_shape)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.pattern.shape[0], *self.feature_shape)


def numpy_dtype(dtype: DTypeLike) -> np.dtype:
    """A dtype as NumPy or torch names it."""
    try:
        return np.dtype(str(dtype).removeprefix("torch.") if "torch" in str(dtype) else dtype)
    except (TypeError, ValueError, SyntaxError):
        raise InputTypeError(f"unknown dtype {dtype!r}") from None


def kernel_dtype(dtype: DTypeLike) -> np.dtype:
    if (parsed := numpy_dtype(dtype)) not in (np.float32, np.float64):
        raise InputTypeError(f"dtype must be float32 or float64, got {parsed}")
    return parsed


def thread_limit(threads: int | None) -> int:
    if threads is None:
        return min(allowed_threads(), MAX_THREADS)
    if not isinstance(threads, Integral) or not 1 <= threads <= MAX_THREADS:
        raise InputError(f"threads must be 1 to {MAX_THREADS}, got {threads!r}")
    return int(threads)
