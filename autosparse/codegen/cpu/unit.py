"""What the two kinds of inner loop share: a unit's streams, its rows, and the watch for NaN."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from autosparse.codegen.compiler import T
from autosparse.codegen.ir import Array, Expr, Register, branch, constant, let, loop, pick, tree
from autosparse.formats.walk import Step


def rolled_loop(count: Expr) -> Iterator[Expr]:
    """A loop that LLVM leaves as it is. Its own unrolling slows short rows, and every build."""
    for counter in loop(count):
        T.evaluate(T.call_extern("int32", "keep_rolled"))
        yield counter


@dataclass(frozen=True)
class Entry:
    value: Expr
    at_column: Expr


@dataclass(frozen=True)
class Run:
    """A unit's steps in one stream."""

    step: Step
    first: Expr
    count: Expr
    indices: Array
    values: Array

    def batches(self, size: int) -> Iterator[tuple[Array, Array]]:
        """Loop over whole batches of `size` steps, giving the indices and values of each."""
        for batch in rolled_loop(self.count // size):
            yield self._at(self.first + batch * size)

    def rest(self, size: int) -> Iterator[tuple[Array, Array]]:
        """Loop over the single steps that `batches(size)` leaves."""
        if size > 1:
            for step in rolled_loop(self.count % size):
                yield self._at(self.first + self.count // size * size + step)

    def _at(self, step: Expr) -> tuple[Array, Array]:
        return self.indices + step * self.step.indices, self.values + step * self.step.values


@dataclass(frozen=True)
class Output:
    """The result, as far as one task's band of features goes."""

    real: Array
    spare: Array | None
    width: int

    def row(self, row: Expr) -> Iterator[Array]:
        """Where a row goes. With spare rows that takes a branch, so this is used as a loop."""
        if self.spare is None:
            yield self.real + row * self.width
            return
        rows = self.real.shape[0]
        for is_real in branch(row < rows):
            yield self.real + row * self.width if is_real else self.spare + (row - rows) * self.width


@dataclass(frozen=True)
class Unit:
    runs: list[Run]
    rows: list[Expr]  # those that only fill the unit repeat an earlier one, so store them last to first
    resumes: Expr | None  # whether an earlier panel has started these rows; None without panels


class NanWatch:
    """Sums all that a task stores, to tell whether any of it is NaN.

    Padding is a zero times some row of the dense operand, which is harmless unless that row holds
    Inf or NaN. The caller then runs an exact kernel, so the inner loops need no masks.
    """

    def __init__(self, dtype: str, *, active: bool) -> None:
        lanes = (1, 2, 4, 8, 16) if active else ()
        self._sums = {n: Register(dtype, n, constant(0, dtype, n)) for n in lanes}
        self._used: set[int] = set()

    def see(self, values: list[tuple[Expr, int]]) -> None:
        for lanes, total in self._sums.items():
            if alike := [value for value, n in values if n == lanes]:
                total.set(total.value + tree(lambda a, b: a + b, alike))
                self._used.add(lanes)

    def result(self) -> Expr:
        totals = {n: let(self._sums[n].value) for n in sorted(self._used)}
        scalars = [pick(total, n, [lane]) for n, total in totals.items() for lane in range(n)]
        return T.cast(T.isnan(let(tree(lambda a, b: a + b, scalars))), "int64") if scalars else T.int64(0)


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
