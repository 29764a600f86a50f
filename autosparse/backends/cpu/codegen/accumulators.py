"""A reduction's accumulators, and how they are loaded from and stored to the result."""

from __future__ import annotations

from collections.abc import Iterator
from operator import add
from typing import cast

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.entry import Entry
from autosparse.backends.codegen.ir import (
    Array,
    Expr,
    Register,
    branch,
    constant,
    let,
    pick,
    splat,
    tree,
    vector_type,
    when,
)
from autosparse.backends.cpu.codegen.arithmetic import Arithmetic
from autosparse.backends.cpu.codegen.builder import CpuBuilder
from autosparse.backends.cpu.codegen.row_block import RowBlock
from autosparse.backends.cpu.codegen.views import Views
from autosparse.backends.cpu.plan import CpuSpec
from autosparse.ops.formulas import Reduction
from autosparse.ops.iteration import RESULT
from autosparse.ops.terms import COUNT, LEFT, RIGHT, TOTAL

SPARE = "spare rows"  # the view of the rows that follow the result's last


def combine(formula: Reduction, dtype: str, lanes: int, left: Expr, right: Expr) -> Expr:
    # An extreme tests its first side for NaN. That should not be the running total, which is `left`.
    sides = {LEFT.name: right, RIGHT.name: left}
    return Arithmetic(dtype, lanes).evaluate(formula.combine, lambda side: sides[side.name])


def finished(builder: CpuBuilder, piece: Views, row: Expr, total: Expr) -> Expr:
    """Apply the formula's last step, such as the division of a mean, to a row's accumulated value."""
    finish, known = cast(Reduction, builder.spec.formula).finish, {TOTAL.name: total}
    if COUNT.name in finish.operands:
        known[COUNT.name] = splat(T.cast(builder.row_length(row), builder.spec.accumulator), piece.lanes)
    return builder.evaluate(finish, piece, Entry(row), known)


def store(spec: CpuSpec, target: Array, value: Expr, lanes: int) -> None:
    """Store part of the result, past the caches if the schedule says so and it is wide enough."""
    each = 16 // spec.itemsize
    if not spec.stream or lanes < each:
        target.store(value, 0, lanes)
        return
    if lanes == 4 * each:
        bits = T.reinterpret(vector_type("int32", 16), value)
        T.evaluate(T.call_extern("int32", "stream_line", target.address(), bits))
        return
    for at in range(0, lanes, each):
        bits = T.reinterpret(vector_type("int32", 4), pick(value, lanes, range(at, at + each)))
        T.evaluate(T.call_extern("int32", "stream", target.address(at), bits))


class Accumulators:
    """Registers for some rows by the vectors of a tile, which start at the reduction's identity."""

    def __init__(self, builder: CpuBuilder, pieces: list[Views], height: int) -> None:
        self._builder, self._pieces, self._dtype = builder, pieces, builder.spec.accumulator
        self._formula = cast(Reduction, builder.spec.formula)
        starts = [(p.lanes, constant(self._formula.start.value, self._dtype, p.lanes)) for p in pieces]
        self.registers = [[Register(self._dtype, *start) for start in starts] for _ in range(height)]

    def add(self, row: int, piece: int, value: Expr) -> None:
        register = self.registers[row][piece]
        register.set(combine(self._formula, self._dtype, register.lanes, register.value, value))

    def absorb(self, other: Accumulators) -> None:
        for row, registers in enumerate(other.registers):
            for piece, register in enumerate(registers):
                self.add(row, piece, register.value)

    def resume(self, row_block: RowBlock) -> None:
        if row_block.resumes is not None:
            with when(row_block.resumes):
                self.load(row_block.rows)

    def load(self, rows: list[Expr]) -> None:
        for row, registers in zip(rows, self.registers, strict=True):
            for piece, register in zip(self._pieces, registers, strict=True):
                register.set(piece.load(RESULT, row))

    def store(self, rows: list[Expr], *, finish: bool = False) -> None:
        for row, registers in reversed(list(zip(rows, self.registers, strict=True))):
            for name, line in self._places(row):
                for piece, register in zip(self._pieces, registers, strict=True):
                    value = finished(self._builder, piece, row, register.value) if finish else register.value
                    if self._builder.spec.stream:
                        store(self._builder.spec, piece[name].line(line), let(value), piece.lanes)
                    else:
                        piece.store(name, line, value)

    def _places(self, row: Expr) -> Iterator[tuple[str, Expr]]:
        """Yield the view and line that a row is stored to: once, or in each arm of a branch on spare rows."""
        rows = self._builder.rows
        for is_real in branch(row < rows) if self._builder.spec.spare_rows else [True]:
            yield (RESULT, row) if is_real else (SPARE, row - rows)


class NanCheck:
    """Sums all that a task stores, to tell whether any of it is NaN.

    In a product, padding is a zero times some row of the dense operand, which is harmless unless that
    row holds Inf or NaN. The caller then runs an exact kernel, so the inner loops need no masks.
    """

    def __init__(self, dtype: str, *, active: bool) -> None:
        lanes = (1, 2, 4, 8, 16) if active and "float" in dtype else ()
        self._sums = {n: Register(dtype, n, constant(0, dtype, n)) for n in lanes}
        self._used: set[int] = set()

    def see(self, values: list[tuple[Expr, int]]) -> None:
        for lanes, total in self._sums.items():
            if alike := [value for value, n in values if n == lanes]:
                total.set(total.value + tree(add, alike))
                self._used.add(lanes)

    def result(self) -> Expr:
        sums = {n: let(self._sums[n].value) for n in sorted(self._used)}
        scalars = [pick(total, n, [lane]) for n, total in sums.items() for lane in range(n)]
        return T.cast(T.isnan(let(tree(add, scalars))), "int64") if scalars else T.int64(0)
