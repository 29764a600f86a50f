"""A reduction of each row's messages."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import cast

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.entry import Entry
from autosparse.backends.codegen.ir import Expr, Register
from autosparse.backends.cuda.codegen.accumulators import Accumulators, whole_rows
from autosparse.backends.cuda.codegen.builder import CudaBuilder
from autosparse.ops.formulas import Reduction
from autosparse.ops.terms import COUNT, LEFT, RIGHT, TOTAL


def emit(builder: CudaBuilder) -> None:
    finish = cast(Reduction, builder.spec.formula).finish
    for totals in whole_rows(builder, _Combined):
        part, unit, values = totals.part, totals.unit, (register.value for register in totals.registers)
        for place, row in enumerate(unit.rows):
            known = {COUNT.name: [_row_length(builder, row)]} if COUNT.name in finish.operands else {}
            for vector in part.vectors:
                known[TOTAL.name] = list(islice(values, vector.width))
                result = part.evaluate(finish, Entry(row, place=place), vector, known)
                part.store(result, row, vector, place == 0 or unit.home + place < builder.sizes["rows"])


def _row_length(builder: CudaBuilder, row: Expr) -> Expr:
    indptr = builder.arrays["indptr"].array()
    return T.cast(indptr[row + 1] - indptr[row], builder.spec.accumulator)


class _Combined(Accumulators):
    """By row, vector and element."""

    @property
    def formula(self) -> Reduction:
        return cast(Reduction, self.spec.formula)

    def starts(self) -> list[float]:
        return [self.formula.start.value] * self.spec.totals

    def add(self, entries: list[Entry]) -> None:
        for entry in entries:
            messages = [
                m for v in self.part.vectors for m in self.part.evaluate(self.formula.message, entry, v)
            ]
            for total, message in zip(self.registers[entry.place * len(messages) :], messages, strict=False):
                total.set(T.Select(entry.is_real, self._with(total, message), total.value))

    def absorb(self, other: Sequence[Expr]) -> None:
        for total, value in zip(self.registers, other, strict=True):
            total.set(self._with(total, value))

    def _with(self, total: Register, value: Expr) -> Expr:
        sides = {LEFT.name: total.value, RIGHT.name: value}
        return self.part.arithmetic.evaluate(self.formula.combine, lambda side: sides[side.name])
