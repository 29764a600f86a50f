"""A reduction of each row's messages."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import cast

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.entry import Entry
from autosparse.backends.codegen.ir import Expr, Register
from autosparse.backends.cuda.codegen.accumulators import Accumulators, accumulate_rows
from autosparse.backends.cuda.codegen.builder import CudaBuilder
from autosparse.ops.formulas import Reduction
from autosparse.ops.terms import COUNT, LEFT, RIGHT, TOTAL


def emit(builder: CudaBuilder) -> None:
    finish = cast(Reduction, builder.spec.formula).finish
    for accumulators in accumulate_rows(builder, _ReductionAccumulators):
        tile, item = accumulators.tile, accumulators.item
        values = (register.value for register in accumulators.registers)
        for place, row in enumerate(item.rows):
            known = {COUNT.name: [_row_length(builder, row)]} if COUNT.name in finish.operands else {}
            for vector in tile.vectors:
                known[TOTAL.name] = list(islice(values, vector.width))
                result = tile.evaluate(finish, Entry(row, place=place), vector, known)
                tile.store(result, row, vector, place == 0 or item.first_row + place < builder.sizes["rows"])


def _row_length(builder: CudaBuilder, row: Expr) -> Expr:
    indptr = builder.arrays["indptr"].array()
    return T.cast(indptr[row + 1] - indptr[row], builder.spec.accumulator)


class _ReductionAccumulators(Accumulators):
    """The registers are ordered by row, then by vector, then by element."""

    @property
    def formula(self) -> Reduction:
        return cast(Reduction, self.spec.formula)

    def starts(self) -> list[float]:
        return [self.formula.start.value] * self.spec.accumulator_count

    def add(self, entries: list[Entry]) -> None:
        for entry in entries:
            messages = self.tile.evaluate_all(self.formula.message, entry)
            for total, message in zip(self.registers[entry.place * len(messages) :], messages, strict=False):
                total.set(T.Select(entry.is_real, self._combined(total, message), total.value))

    def combine_with(self, other: Sequence[Expr]) -> None:
        for total, value in zip(self.registers, other, strict=True):
            total.set(self._combined(total, value))

    def _combined(self, total: Register, value: Expr) -> Expr:
        sides = {LEFT.name: total.value, RIGHT.name: value}
        return self.tile.arithmetic.evaluate(self.formula.combine, lambda side: sides[side.name])
