"""A kernel's dense arrays, and the loops that go over their feature axes together."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import Array, Expr, is_static, let, loop, splat, when
from autosparse.matrix.integers import ceil_div
from autosparse.ops.iteration import HEADS, INNER


def rolled_loop(count: Expr) -> Iterator[Expr]:
    """Emit a loop that LLVM does not unroll. Its own unrolling slows short rows, and every build."""
    for counter in loop(count):
        if not is_static(counter):
            T.evaluate(T.call_extern("int32", "keep_rolled"))
        yield counter


@dataclass(frozen=True)
class View:
    """A dense array with its strides."""

    array: Array
    line_stride: Expr  # along its first axis
    strides: tuple[Expr, ...]  # along the axes of the iteration space

    def line(self, number: Expr) -> Array:
        return self.array + number * self.line_stride


@dataclass(frozen=True)
class Views:
    """The views of all dense arrays at one point of the iteration space.

    A vector that is loaded or stored through them has `lanes` elements along `axis`.
    """

    extents: tuple[Expr, ...]
    by_name: Mapping[str, View]
    axis: int = INNER
    lanes: int = 1

    def __getitem__(self, name: str) -> View:
        return self.by_name[name]

    def having(self, name: str, view: View) -> Views:
        return replace(self, by_name={**self.by_name, name: view})

    def along(self, axis: int, steps: Expr) -> Views:
        moved = {
            name: view
            if is_static(view.strides[axis], 0)
            else replace(view, array=view.array + steps * view.strides[axis])
            for name, view in self.by_name.items()
        }
        return replace(self, by_name=moved)

    def vector(self, axis: int, start: Expr, lanes: int) -> Views:
        return replace(self.along(axis, start), axis=axis, lanes=lanes)

    def load(self, name: str, line: Expr) -> Expr:
        view = self[name]
        if is_static(view.strides[self.axis], 0):
            return splat(view.line(line).load(), self.lanes)
        return view.line(line).load(0, self.lanes)

    def store(self, name: str, line: Expr, value: Expr) -> None:
        self[name].line(line).store(value, 0, self.lanes)

    def head_blocks(self, heads: int, axis: int = 0) -> Iterator[list[Views]]:
        """Loop over the outer axes, and over the last of them so many at a time."""
        if axis < len(self.extents) + HEADS:
            for step in rolled_loop(self.extents[axis]):
                yield from self.along(axis, step).head_blocks(heads, axis + 1)
            return
        for block in rolled_loop(self.extents[HEADS] // heads):
            yield [self.along(HEADS, block * heads + head) for head in range(heads)]

    def tiles(self, size: int, lanes: int, least: int = 1) -> Iterator[list[Views]]:
        """Loop over all features, about `size` at a time, as vectors of `least` to `lanes` elements."""
        heads, inner = self.extents[HEADS], self.extents[INNER]
        room = (
            max(1, size // (ceil_div(inner, lanes) * lanes)) if is_static(inner) and is_static(heads) else 1
        )
        together = max(n for n in range(1, room + 1) if n == 1 or heads % n == 0)
        for block in self.head_blocks(together):
            for start, length in spans(inner, size, least):
                pieces = covering_pieces(length, lanes)
                yield [head.vector(INNER, start + at, n) for head in block for at, n in pieces]


def spans(extent: Expr, size: int, least: int = 1) -> Iterator[tuple[Expr, int]]:
    """Loop over an axis as (start, length). The rest of an unknown extent comes in powers of two."""
    for span in rolled_loop(extent // size):
        yield span * size, size
    rest = let(extent % size)
    if is_static(rest):
        yield from [(extent - rest, rest)] if rest else []
        return
    for length in (1 << bit for bit in range((size - 1).bit_length()) if 1 << bit >= least):
        with when(rest & length > 0):
            yield let(extent - (rest & 2 * length - 1)), length


def vector_pieces(length: int, lanes: int) -> list[tuple[int, int]]:
    """Cut a length into (start, lanes) pieces that are powers of two.

    >>> vector_pieces(23, 8)
    [(0, 8), (8, 8), (16, 4), (20, 2), (22, 1)]
    """
    pieces, start = [], 0
    while start < length:
        size = min(lanes, 1 << (length - start).bit_length() - 1)
        pieces.append((start, size))
        start += size
    return pieces


def covering_pieces(length: int, lanes: int) -> list[tuple[int, int]]:
    """Cut a length as `vector_pieces` does, but cover a ragged end with one overlapping vector.

    >>> covering_pieces(23, 8)
    [(0, 8), (8, 8), (15, 8)]
    """
    lanes = min(lanes, 1 << length.bit_length() - 1)
    rest = length % lanes
    last = 1 << (rest - 1).bit_length()
    return vector_pieces(length - rest, lanes) + ([(length - last, last)] if rest else [])
