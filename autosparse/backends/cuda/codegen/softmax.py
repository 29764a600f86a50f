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
from autosparse.backends.cuda.codegen.accumulators import Accumulators, accumulate_rows
from autosparse.backends.cuda.codegen.builder import CudaBuilder
from autosparse.backends.cuda.codegen.threads import i32
from autosparse.backends.cuda.codegen.walk import batches
from autosparse.ops.formulas import Softmax


def emit(builder: CudaBuilder) -> None:
    if builder.spec.formula.per_entry:
        _weights(builder)
        return
    for accumulators in accumulate_rows(builder, _SoftmaxAccumulators):
        _, weight, *sums = (register.value for register in accumulators.registers)
        one = accumulators.tile.arithmetic.constant(1)
        scale = let(one / T.Select(accumulators.item.count > 0, weight, one))
        for n, vector in enumerate(accumulators.tile.vectors):
            values = [total * scale for total in sums[n * vector.width : (n + 1) * vector.width]]
            accumulators.tile.store(values, accumulators.item.first_row, vector)


def _weights(builder: CudaBuilder) -> None:
    """Store each entry's weight. The pieces of a cut row do so in a third launch, after their merge."""
    merges = builder.spec.merges
    for item in builder.work_items():
        accumulators = _SoftmaxAccumulators(builder, item)
        accumulators.add_item()
        if merges:
            with when(T.And(accumulators.is_leader, item.scratch_line >= 0)):
                accumulators.save(item.scratch_line)
        accumulators.store_weights(item.scratch_line < 0)
    if not merges:
        return
    for item in builder.work_items("merges"):
        accumulators = _SoftmaxAccumulators(builder, item)
        accumulators.add_partial_results()
        for line in accumulators.scratch_lines():
            accumulators.save(line)
    for item in builder.work_items():
        accumulators = _SoftmaxAccumulators(builder, item)
        with when(item.scratch_line >= 0):
            accumulators.combine_with(accumulators.saved(item.scratch_line))
        accumulators.store_weights(item.scratch_line >= 0)


class _SoftmaxAccumulators(Accumulators):
    """The registers hold the top score, then the sum of the weights, then that of each weighted message."""

    @property
    def formula(self) -> Softmax:
        return cast(Softmax, self.spec.formula)

    def starts(self) -> list[float]:
        return [-math.inf] + [0] * (self.spec.accumulator_count - 1)

    def add(self, entries: list[Entry]) -> None:
        tile, message, constant = self.tile, self.formula.message, self.tile.arithmetic.constant
        scored = zip(entries, tile.scores(self.formula.score, entries), strict=True)
        scores = [let(T.Select(entry.is_real, score, constant(-math.inf))) for entry, score in scored]
        shift = self._raise_top(tree(T.max, scores))
        for entry, score in zip(entries, scores, strict=True):
            weight = let(T.exp(score - shift))
            terms = [weight]
            if message is not None:
                terms += [weight * element for element in tile.evaluate_all(message, entry)]
            for total, term in zip(self.registers[1:], terms, strict=True):
                total.set(T.Select(entry.is_real, total.value + term, total.value))

    def combine_with(self, other: Sequence[Expr]) -> None:
        scale = let(T.exp(other[0] - self._raise_top(other[0])))
        for total, value in zip(self.registers[1:], other[1:], strict=True):
            total.set(total.value + value * scale)

    def store_weights(self, wanted: Expr) -> None:
        item, tile, (top, total) = self.item, self.tile, self.registers
        if wanted is not True:
            steps = replace(item.ranges[0], count=let(T.Select(wanted, item.count, i32(0))))
            item = replace(item, ranges=[steps])
        scale = let(tile.arithmetic.constant(1) / total.value)
        for entries in batches(self.builder, item):
            for entry, score in zip(entries, tile.scores(self.formula.score, entries), strict=True):
                tile.store([T.exp(score - top.value) * scale], entry.number, tile.vectors[0], entry.is_real)
            tile.drop_loads()

    def _raise_top(self, score: Expr) -> Expr:
        """Update the top score, and return what to subtract from scores. The sums keep any NaN."""
        (top, *sums), constant = self.registers, self.tile.arithmetic.constant
        higher = let(T.max(top.value, score))
        shift = let(T.Select(higher > constant(-math.inf), higher, constant(0)))
        scale = let(T.exp(top.value - shift))
        for total in sums:
            total.set(total.value * scale)
        top.set(higher)
        return shift
