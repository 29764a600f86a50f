"""Small helpers over TVM's IR builder, so that a generator reads like the loops that it emits."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from autosparse.backends.codegen.compiler import T
from autosparse.dtypes import HALVES
from autosparse.matrix.integers import ceil_div

Expr = Any  # a TVM expression, or a Python number

_NO_HEAP = {"disable_lower_builtin": True}  # or else a local buffer on the CPU is a heap call


def i64(value: Expr) -> Expr:
    return T.int64(value) if isinstance(value, int) else T.cast(value, "int64")


def let(value: Expr) -> Expr:
    """Compute a value here, once.

    Only an index is bound to a name. TVM's analysis substitutes names, in time exponential in their depth.
    """
    if isinstance(value, int):
        return value
    dtype = str(value.ty.dtype)
    return T.Bind(value) if dtype == "int64" else Register(dtype, 1, value).value


def is_static(value: Expr, number: int | None = None) -> bool:
    """Return whether a value is known as the code is generated, and equals `number` if that is given."""
    return isinstance(value, int) and number in (None, value)


def loop(count: Expr) -> Iterator[Expr]:
    """Emit a loop from zero. TVM miscompiles some loops that start elsewhere, so callers add an offset."""
    if is_static(count) and count <= 1:
        yield from range(count)
        return
    with T.serial(i64(0), i64(count)) as counter:
        yield counter


@contextmanager
def as_long_as(condition: Expr) -> Iterator[None]:
    with T.While(condition):
        yield


def branch(condition: Expr) -> Iterator[bool]:
    """Emit the caller's loop body twice: for when the condition holds, and for when it does not."""
    with T.If(condition):
        with T.Then():
            yield True
        with T.Else():
            yield False


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    if condition is True:
        yield
        return
    with T.If(condition), T.Then():
        yield


def both(a: Expr, b: Expr) -> Expr:
    """Return the conjunction of two conditions, either of which may be the constant True."""
    if a is True:
        return b
    return a if b is True else T.And(a, b)


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def splat(value: Expr, lanes: int) -> Expr:
    return value if lanes == 1 else T.Broadcast(value, lanes)


def constant(value: float, dtype: str, lanes: int = 1) -> Expr:
    return splat(T.FloatImm(dtype, value) if "float" in dtype else T.IntImm(dtype, int(value)), lanes)


def pick(vector: Expr, lanes: int, chosen: Sequence[int]) -> Expr:
    """Return the chosen lanes of a vector that has `lanes` of them."""
    if list(chosen) == list(range(lanes)):
        return vector
    if lanes == 1:
        return splat(vector, len(chosen))
    copies = ceil_div(len(chosen), lanes)  # a shuffle gives no more lanes than it gets
    return T.Shuffle([vector] * copies, list(chosen))


def joined(vectors: Sequence[Expr], lanes: int) -> Expr:
    """Concatenate vectors that have `lanes` lanes each."""
    return vectors[0] if len(vectors) == 1 else T.Shuffle(list(vectors), list(range(len(vectors) * lanes)))


def exchange(a: Expr, b: Expr, lanes: int, block: int) -> tuple[Expr, Expr]:
    """Interleave two vectors by half blocks of lanes.

    Each block of the first result has the first halves of both vectors' blocks, and each block of the second
    result their second halves.
    """
    half = block // 2
    firsts = [at + side + n for at in range(0, lanes, block) for side in (0, lanes) for n in range(half)]
    return T.Shuffle([a, b], firsts), T.Shuffle([a, b], [lane + half for lane in firsts])


def transposed(lines: list[Expr]) -> list[Expr]:
    """Transpose a square of vectors."""
    side = block = len(lines)
    lines = list(map(let, lines))
    while block > 1:
        half = block // 2
        for n in (n for n in range(side) if n % block < half):
            lines[n], lines[n + half] = map(let, exchange(lines[n], lines[n + half], side, block))
        block = half
    return lines


def tree(combine: Callable[[Expr, Expr], Expr], values: Sequence[Expr]) -> Expr:
    """Combine in pairs, which makes a shorter chain of dependent instructions than a row does."""
    half = len(values) // 2
    return combine(tree(combine, values[:half]), tree(combine, values[half:])) if half else values[0]


class Register:
    """A variable, which the compiler keeps in a register."""

    def __init__(self, dtype: str, lanes: int = 1, start: Expr = None) -> None:
        self.lanes = lanes
        self._cell = T.alloc_buffer((1,), vector_type(dtype, lanes), scope="local", annotations=_NO_HEAP)
        if start is not None:
            self.set(start)

    @property
    def value(self) -> Expr:
        return self._cell[0]

    def set(self, value: Expr) -> None:
        T.buffer_store(self._cell, value, [0])


@dataclass(frozen=True)
class Array:
    """A pointer into one of a kernel's arguments. Half precision is read and written as float32."""

    buffer: Any
    dtype: str
    shape: tuple[Expr, ...]
    start: Expr = 0

    @classmethod
    def argument(cls, name: str, dtype: str, axes: int = 1) -> Array:
        """Declare an argument. Nothing checks the array, so its axes may differ if `shape` is not read."""
        shape = [T.int64() for _ in range(axes)]
        held = HELD_AS.get(dtype, dtype)
        align = np.dtype(held).itemsize  # TVM would assume 64 bytes, and not check
        return cls(T.arg(name, T.buffer(shape, held, align=align)), dtype, tuple(shape))

    @classmethod
    def local(cls, dtype: str, size: int) -> Array:
        """Declare a short array on the stack."""
        return cls(T.alloc_buffer((size,), dtype, scope="local", annotations=_NO_HEAP), dtype, (size,))

    def line(self, number: Expr) -> Array:
        """Return one row of an argument with two axes. No argument can be declared after this."""
        size, align = self.shape[0] * self.shape[1], np.dtype(self.dtype).itemsize
        flat = T.decl_buffer((size,), self.dtype, data=self.buffer.data, align=align)
        return Array(flat, self.dtype, self.shape[1:], let(number * self.shape[1]))

    def __add__(self, offset: Expr) -> Array:
        return Array(self.buffer, self.dtype, self.shape, self.start + offset)

    def __getitem__(self, at: Expr) -> Expr:
        """Load an integer element, widened so that arithmetic on it cannot overflow."""
        return i64(self.load(at))

    def __setitem__(self, at: Expr, integer: Expr) -> None:
        self.store(T.cast(i64(integer), self.dtype), at)

    def load(self, at: Expr = 0, lanes: int = 1) -> Expr:
        value = self.buffer[self._index(at, lanes)]
        return widened(value, self.dtype, lanes) if self.dtype in HALVES else value

    def store(self, value: Expr, at: Expr = 0, lanes: int = 1) -> None:
        held = rounded(let(value), self.dtype, lanes) if self.dtype in HALVES else value
        T.buffer_store(self.buffer, held, [self._index(at, lanes)])

    def address(self, at: Expr = 0) -> Expr:
        return T.address_of(self.buffer[self._index(at, 1)])

    def _index(self, at: Expr, lanes: int) -> Expr:
        first = i64(self.start + at)
        return first if lanes == 1 else T.Ramp(first, i64(1), lanes)


HELD_AS = {"float16": "uint16", "bfloat16": "uint16", "complex64": "float32", "complex128": "float64"}


def widened(bits: Expr, half: str, lanes: int) -> Expr:
    """Return the float32 values of half-precision bits."""
    single = vector_type("float32", lanes)
    if half == "float16":
        return T.cast(T.reinterpret(vector_type(half, lanes), bits), single)
    return T.reinterpret(single, T.cast(bits, vector_type("uint32", lanes)) << constant(16, "uint32", lanes))


def rounded(single: Expr, half: str, lanes: int) -> Expr:
    """Return the bits of float32 values in half precision, rounded to nearest with ties to even."""
    short = vector_type("uint16", lanes)
    if half == "float16":
        return T.reinterpret(short, T.cast(single, vector_type(half, lanes)))
    one, shift, below_half, nan = (constant(n, "uint32", lanes) for n in (1, 16, 0x7FFF, 0x7FC0))
    bits = T.reinterpret(vector_type("uint32", lanes), single)
    return T.cast(T.Select(T.isnan(single), nan, bits + below_half + (bits >> shift & one) >> shift), short)
