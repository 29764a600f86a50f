"""A softmax over each row, alone or fused with the sum that it weights.

It keeps the top score so far, and scales its sums down whenever that rises. So attention takes one pass over
the entries, and stores nothing for them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.entry import Entry
from autosparse.backends.codegen.ir import Expr, let, tree, when
from autosparse.backends.cuda.codegen.accumulators import Accumulators, whole_rows
from autosparse.backends.cuda.codegen.builder import CudaBuilder
from autosparse.backends.cuda.codegen.threads import i32
from autosparse.backends.cuda.codegen.walk import batches
from autosparse.ops.formulas import Softmax


def emit(builder: CudaBuilder) -> None:
    if builder.spec.formula.per_entry:
        _weights(builder)
        return
    for totals in whole_rows(builder, _Weighted):
        _, weight, *sums = (register.value for register in totals.registers)
        one = totals.part.arithmetic.constant(1)
        scale = let(one / T.Select(totals.unit.count > 0, weight, one))
        for n, vector in enumerate(totals.part.vectors):
            values = [total * scale for total in sums[n * vector.width : (n + 1) * vector.width]]
            totals.part.store(values, totals.unit.home, vector)


def _weights(builder: CudaBuilder) -> None:
    """A row in one piece is done at once. The pieces of another wait for a merge, which tells them all."""
    merges = builder.spec.merges
    for unit in builder.units():
        (totals := _Weighted(builder, unit)).add_unit()
        if merges:
            with when(T.And(builder.leads(unit), unit.spare >= 0)):
                totals.save(unit.spare)
        totals.store_weights(unit.spare < 0)
    if not merges:
        return
    for unit in builder.units("merges"):
        (totals := _Weighted(builder, unit)).add_pieces()
        for line in totals.spare_lines():
            totals.save(line)
    for unit in builder.units():
        totals = _Weighted(builder, unit)
        with when(unit.spare >= 0):
            totals.absorb(totals.saved(unit.spare))
        totals.store_weights(unit.spare >= 0)


class _Weighted(Accumulators):
    """The top score, then the sum of the weights, then that of each weighted message."""

    @property
    def formula(self) -> Softmax:
        return cast(Softmax, self.spec.formula)

    def starts(self) -> list[float]:
        return [-math.inf] + [0] * (self.spec.totals - 1)

    def add(self, entries: list[Entry]) -> None:
        part, message, constant = self.part, self.formula.message, self.part.arithmetic.constant
        scored = zip(entries, part.scores(self.formula.score, entries), strict=True)
        scores = [let(T.Select(entry.is_real, score, constant(-math.inf))) for entry, score in scored]
        shift = self._raise_top(tree(T.max, scores))
        for entry, score in zip(entries, scores, strict=True):
            weight = let(T.exp(score - shift))
            messages = (
                [] if message is None else [m for v in part.vectors for m in part.evaluate(message, entry, v)]
            )
            for total, term in zip(
                self.registers[1:], [weight, *(weight * m for m in messages)], strict=True
            ):
                total.set(T.Select(entry.is_real, total.value + term, total.value))

    def absorb(self, other: Sequence[Expr]) -> None:
        scale = let(T.exp(other[0] - self._raise_top(other[0])))
        for total, value in zip(self.registers[1:], other[1:], strict=True):
            total.set(total.value + value * scale)

    def store_weights(self, wanted: Expr) -> None:
        unit, part, (top, total) = self.unit, self.part, self.registers
        if wanted is not True:
            unit = replace(
                unit, runs=[replace(unit.runs[0], count=let(T.Select(wanted, unit.count, i32(0))))]
            )
        scale = let(part.arithmetic.constant(1) / total.value)
        for entries in batches(self.builder, unit):
            for entry, score in zip(entries, part.scores(self.formula.score, entries), strict=True):
                part.store([T.exp(score - top.value) * scale], entry.number, part.vectors[0], entry.is_real)
            part.forget()

    def _raise_top(self, score: Expr) -> Expr:
        """Returns what to take from a score. A NaN may be lost here, but not in the sums."""
        (top, *sums), constant = self.registers, self.part.arithmetic.constant
        higher = let(T.max(top.value, score))
        shift = let(T.Select(higher > constant(-math.inf), higher, constant(0)))
        scale = let(T.exp(top.value - shift))
        for total in sums:
            total.set(total.value * scale)
        top.set(higher)
        return shift
