"""Small helpers over TVM's IR builder, so that a generator reads like the loops that it emits."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from autosparse.codegen.compiler import T

Expr = Any  # a TVM expression, or a Python number


def i64(value: Expr) -> Expr:
    return T.int64(value) if isinstance(value, int) else T.cast(value, "int64")


def let(value: Expr) -> Expr:
    """Compute a value here, once."""
    return T.Bind(value)


def loop(count: Expr) -> Iterator[Expr]:
    """Count from zero. TVM miscompiles some loops that start elsewhere, so callers add their offset."""
    with T.serial(i64(0), i64(count)) as counter:
        yield counter


def branch(condition: Expr) -> Iterator[bool]:
    """Emit the caller's loop body twice: for when the condition holds, and for when it does not."""
    with T.If(condition):
        with T.Then():
            yield True
        with T.Else():
            yield False


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def splat(value: Expr, lanes: int) -> Expr:
    return value if lanes == 1 else T.Broadcast(value, lanes)


def constant(value: float, dtype: str, lanes: int = 1) -> Expr:
    return splat(T.FloatImm(dtype, value), lanes)


def pick(vector: Expr, lanes: int, chosen: Sequence[int]) -> Expr:
    """The chosen lanes of a vector that has so many."""
    if list(chosen) == list(range(lanes)):
        return vector
    if lanes == 1:
        return splat(vector, len(chosen))
    return T.Shuffle([vector] * -(-len(chosen) // lanes), list(chosen))  # it gives no more lanes than it gets


def vector_of(scalars: Sequence[Expr]) -> Expr:
    return scalars[0] if len(scalars) == 1 else T.Shuffle(list(scalars), list(range(len(scalars))))


def tree(combine: Callable[[Expr, Expr], Expr], values: Sequence[Expr]) -> Expr:
    """Combine in pairs, which makes a shorter chain of dependent instructions than a row does."""
    half = len(values) // 2
    return combine(tree(combine, values[:half]), tree(combine, values[half:])) if half else values[0]


class Register:
    """A variable, which LLVM keeps in a register."""

    def __init__(self, dtype: str, lanes: int = 1, start: Expr = None) -> None:
        self.lanes = lanes
        self._cell = T.alloc_buffer((1,), vector_type(dtype, lanes))  # scope="local" would call the heap
        if start is not None:
            self.set(start)

    @property
    def value(self) -> Expr:
        return self._cell[0]

    def set(self, value: Expr) -> None:
        T.buffer_store(self._cell, value, [0])


@dataclass(frozen=True)
class Array:
    """A pointer into one of a kernel's arguments."""

    buffer: Any
    dtype: str
    shape: tuple[Expr, ...]
    start: Expr = 0

    @classmethod
    def argument(cls, name: str, dtype: str, *inner: int | None) -> Array:
        """Declare an argument of any length, with these further axes (None for any length)."""
        shape = [T.int64(), *(T.int64() if n is None else i64(n) for n in inner)]
        align = np.dtype(dtype).itemsize  # TVM would assume 64 bytes, and not check
        return cls(T.arg(name, T.buffer(shape, dtype, align=align)), dtype, tuple(shape))

    @functools.cached_property
    def size(self) -> Expr:
        return math.prod(self.shape[1:], start=self.shape[0])

    def flat(self) -> Array:
        """The same memory with one axis. No argument can be declared after this."""
        align = np.dtype(self.dtype).itemsize
        flat = T.decl_buffer((self.size,), self.dtype, data=self.buffer.data, align=align)
        return Array(flat, self.dtype, self.shape)

    def __add__(self, offset: Expr) -> Array:
        return Array(self.buffer, self.dtype, self.shape, self.start + offset)

    def __getitem__(self, at: Expr) -> Expr:
        """An integer element, widened so that arithmetic on it cannot overflow."""
        return i64(self.load(at))

    def load(self, at: Expr = 0, lanes: int = 1) -> Expr:
        return self.buffer[self._index(at, lanes)]

    def store(self, value: Expr, at: Expr = 0, lanes: int = 1) -> None:
        T.buffer_store(self.buffer, value, [self._index(at, lanes)])

    def address(self, at: Expr = 0) -> Expr:
        return T.address_of(self.load(at))

    def _index(self, at: Expr, lanes: int) -> Expr:
        first = i64(self.start + at)
        return first if lanes == 1 else T.Ramp(first, i64(1), lanes)
