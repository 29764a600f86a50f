"""Operators that move entries and compute nothing. They are a few passes over plain arrays.

A pass is a Python function of a `Builder` and of arrays, integers and Nones. It is traced into a kernel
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

Kinds = tuple[
    str | None, ...
]  # for each argument of a pass: an array's dtype, "size" for an integer, or None


def kinds_of(args: Sequence[Any]) -> Kinds:
    return tuple([None if a is None else name_of(a.dtype) if getattr(a, "ndim", 0) else "size" for a in args])


class Variable(Protocol):
    @property
    def value(self) -> Any: ...

    def set(self, value: Any) -> None: ...


class PassBuilder(Protocol):
    task: Any

    def range(self, start: Any, stop: Any) -> Iterator[Any]: ...

    def when(self, condition: Any) -> AbstractContextManager[None]: ...

    def let(self, value: Any) -> Any:
        """Compute a value here, once."""

    def variable(self, start: Any) -> Variable: ...

    def maximum(self, a: Any, b: Any) -> Any: ...

    def minimum(self, a: Any, b: Any) -> Any: ...


class Launcher(Protocol):
    @property
    def tasks(self) -> int:
        """How many the schedule asks for."""

    def beside(self, torch: bool) -> Launcher:
        """The same for a caller who works in torch, or does not."""

    def __call__(self, function: Callable[..., Any], tasks: int, *args: Any) -> int:
        """Run a pass. The result is the bitwise or of the integers that its tasks return."""


class Structural(Formula, ABC):
    name: ClassVar[str]  # its operator's
    kind, space = "structural", "add"
    moves_entries = True
    moves_values = False

    def sample(self, pattern: Pattern) -> Structural:
        """The call that is timed in tuning, which serves all others."""
        return self

    @abstractmethod
    def run(self, launch: Launcher, pattern: Pattern, values: np.ndarray | None) -> tuple[Any, ...]:
        """The new pattern, its values, and any further arrays."""

    @abstractmethod
    def reference(self, pattern: Pattern, values: np.ndarray) -> tuple[Any, ...]:
        """The same by NumPy."""


def row_bounds(pattern: Pattern, tasks: int) -> np.ndarray:
    """Task `t` takes rows `bounds[t]` to `bounds[t + 1]`, and all take about as many entries."""
    shares = np.array([pattern.nnz * task // tasks for task in range(tasks + 1)], np.int32)
    bounds = pattern.indptr.searchsorted(shares)
    bounds[-1] = pattern.shape[0]
    return bounds
