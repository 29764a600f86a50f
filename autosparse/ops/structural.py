"""Operators that move entries and compute nothing. They are a few passes over plain arrays.

A pass is a Python function of a `PassBuilder` and of arrays, integers and Nones. It is traced into a kernel
that all of its tasks run. An array's elements read as int64.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Protocol

import numpy as np

from autosparse.dtypes import name_of
from autosparse.matrix.pattern import Pattern
from autosparse.ops.formulas import Formula

# The type of each argument of a pass: an array's dtype, "size" for an integer, or None.
Kinds = tuple[str | None, ...]


def kinds_of(args: Sequence[Any]) -> Kinds:
    return tuple([_kind_of(arg) for arg in args])


def _kind_of(arg: Any) -> str | None:
    if arg is None:
        return None
    return name_of(arg.dtype) if getattr(arg, "ndim", 0) else "size"


class Variable(Protocol):
    """A mutable integer inside a pass."""

    @property
    def value(self) -> Any: ...

    def set(self, value: Any) -> None: ...


class PassBuilder(Protocol):
    """The statements that a pass is written in. Each back end implements them."""

    task: Any  # the number of the task that is running

    def range(self, start: Any, stop: Any) -> Iterator[Any]: ...

    def when(self, condition: Any) -> AbstractContextManager[None]: ...

    def as_long_as(self, condition: Any) -> AbstractContextManager[None]: ...

    def let(self, value: Any) -> Any:
        """Compute a value here, once."""

    def variable(self, start: Any) -> Variable: ...

    def local_array(self, size: int) -> Any:
        """Return a short array of integers that is the task's own."""

    def select(self, condition: Any, a: Any, b: Any) -> Any:
        """Return `a` if the condition holds, and otherwise `b`. Both are computed."""

    def is_within(self, number: Any, size: Any) -> Any:
        """Return whether `0 <= number < size`, by one comparison."""

    def maximum(self, a: Any, b: Any) -> Any: ...

    def minimum(self, a: Any, b: Any) -> Any: ...

    def sqrt(self, number: Any) -> Any:
        """Return the square root of a float."""


class Launcher(Protocol):
    """A launcher builds passes and runs them on one device."""

    @property
    def tasks(self) -> int:
        """The number of tasks that the schedule asks for."""

    def beside(self, torch: bool) -> Launcher:
        """Return the launcher for a caller who works in torch, or for one who does not."""

    def __call__(self, function: Callable[..., Any], tasks: int, *args: Any) -> int:
        """Run a pass. The result is the bitwise or of the integers that its tasks return."""


class Structural(Formula, ABC):
    """The formula of an operator that rearranges a sparse tensor's entries."""

    name: ClassVar[str]  # its operator's
    kind, space = "structural", "add"
    moves_entries = True
    moves_values = False

    def sample(self, pattern: Pattern) -> Structural:
        """Return the call that tuning times. Its result serves all other calls."""
        return self

    @abstractmethod
    def run(self, launch: Launcher, pattern: Pattern, values: np.ndarray | None) -> tuple[Any, ...]:
        """Return the new pattern, its values, and any further arrays."""

    @abstractmethod
    def reference(self, pattern: Pattern, values: np.ndarray) -> tuple[Any, ...]:
        """Return the same as `run`, computed by NumPy."""


def row_bounds(pattern: Pattern, tasks: int) -> np.ndarray:
    """Split the rows evenly by entries. Task `t` takes rows `bounds[t]` to `bounds[t + 1]`."""
    shares = np.array([pattern.nnz * task // tasks for task in range(tasks + 1)], np.int32)
    bounds = pattern.indptr.searchsorted(shares)
    bounds[-1] = pattern.shape[0]
    return bounds
