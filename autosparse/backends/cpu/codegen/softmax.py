"""A softmax over each row, alone or fused with the sum that it weights.

A row's scores go to `weights`, by entry and then by head, and are exponentiated there in whole vectors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from operator import add
from typing import cast

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.entry import Entry
from autosparse.backends.codegen.ir import Expr, Register, constant, i64, let, pick, when
from autosparse.backends.cpu.codegen import scores
from autosparse.backends.cpu.codegen.arithmetic import Arithmetic
from autosparse.backends.cpu.codegen.builder import CpuBuilder
from autosparse.backends.cpu.codegen.row_block import RowBlock, Run
from autosparse.backends.cpu.codegen.views import View, Views, rolled_loop
from autosparse.ops.formulas import Softmax
from autosparse.ops.iteration import HEADS, RESULT
from autosparse.ops.terms import Term

_WEIGHT = "the weight"


@dataclass(frozen=True)
class _Row:
    number: Expr
    run: Run  # its steps are the entries' places
    entry: Callable[[Expr], Entry]  # at a place


def emit(builder: CpuBuilder) -> None:
    spec, formula = builder.spec, cast(Softmax, builder.spec.formula)
    for views in builder.views():
        if formula.message is not None and not spec.format.whole_rows:
            _zero_rows(builder, views)
        for section, _ in builder.sections():
            for row_block in builder.row_blocks(section):
                for row in (
                    _listed_rows(builder, row_block) if spec.lists_rows else [_own_row(builder, row_block)]
                ):
                    for heads in views.head_blocks(spec.heads_per_vector):
                        _score(builder, formula.score, row, heads)
                        scale = _exponentiate(builder, let(row.run.count * len(heads)), len(heads))
                        if formula.message is None:
                            _store_weights(builder, row, heads, scale)
                        else:
                            _sum_messages(builder, formula.message, row, heads, scale)


def _own_row(builder: CpuBuilder, row_block: RowBlock) -> _Row:
    [run] = row_block.runs
    return _Row(row_block.rows[0], run, lambda place: builder.entries(row_block, run, place)[0])


def _listed_rows(builder: CpuBuilder, row_block: RowBlock) -> Iterator[_Row]:
    """Loop over a row block's rows from the last, listing each one's real entries as (column, number)."""
    listed, height = builder.own["listed"], len(row_block.rows)
    for back in rolled_loop(height):
        count, number = Register("int64", 1, i64(0)), Register("int64", 1, row_block.rows[-1])
        for n, row in enumerate(row_block.rows[:-1]):
            with when(back == height - 1 - n):
                number.set(row)
        for run in row_block.runs:
            for step in run.steps():
                for entry in builder.entries(row_block, run, step):
                    with when(T.EQ(i64(back), i64(height - 1 - entry.place))), when(entry.is_real):
                        listed[2 * count.value], listed[2 * count.value + 1] = entry.column, entry.number
                        count.set(count.value + 1)
        row, run = let(number.value), replace(row_block.runs[0], first=0, count=let(count.value))
        yield _Row(row, run, lambda place, row=row: Entry(row, let(listed[2 * place]), listed[2 * place + 1]))  # type: ignore[misc]


def _score(builder: CpuBuilder, term: Term, row: _Row, heads: list[Views]) -> None:
    spec, weights = builder.spec, builder.own["weights"]
    at_once = spec.unroll if spec.formula.summed else spec.lanes
    for size, places in row.run.phases(max(1, at_once // len(heads))):
        for place in places:
            for n in range(size if spec.prefetch and not spec.lists_rows else 0):
                scores.prefetch(builder, term, row.run, place + n, heads)
            lanes = [(entry, head) for entry in [row.entry(place + n) for n in range(size)] for head in heads]
            weights.store(
                scores.scores(builder, term, lanes), (place - row.run.first) * len(heads), len(lanes)
            )


def _exponentiate(builder: CpuBuilder, count: Expr, heads: int) -> Expr:
    """Exponentiate the scores in place, and return the factor that makes each head's sum to one.

    Minus infinity fills the last vector.
    """
    weights, dtype, lanes = builder.own["weights"], builder.spec.accumulator, builder.spec.lanes
    arithmetic, vectors = Arithmetic(dtype, lanes), let((count + lanes - 1) // lanes)
    weights.store(arithmetic.constant(-math.inf), count, lanes)

    def larger(a: Expr, b: Expr) -> Expr:
        return T.Select(a > b, a, b)  # a NaN may be lost here, but not in the sum

    def of_each_head(combine: Callable[[Expr, Expr], Expr], vector: Expr) -> Expr:
        for distance in (1 << bit for bit in range(heads.bit_length() - 1, lanes.bit_length() - 1)):
            vector = let(combine(vector, pick(vector, lanes, [lane ^ distance for lane in range(lanes)])))
        return let(vector)

    top, total = (Register(dtype, lanes, arithmetic.constant(start)) for start in (-math.inf, 0))
    for n in rolled_loop(vectors):
        top.set(larger(top.value, let(weights.load(n * lanes, lanes))))
    shift = of_each_head(larger, top.value)
    for n in rolled_loop(vectors):
        weight = let(arithmetic.exp(weights.load(n * lanes, lanes) - shift))
        weights.store(weight, n * lanes, lanes)
        total.set(total.value + weight)
    one, sums = arithmetic.constant(1), of_each_head(add, total.value)
    return let(one / larger(one, sums))  # the top weight is one, so only an empty row has less


def _store_weights(builder: CpuBuilder, row: _Row, heads: list[Views], scale: Expr) -> None:
    """Store a row's scaled weights.

    A block's heads are adjacent in the result. If there are no other heads, so are a row's entries.
    """
    weights, out = builder.own["weights"], heads[0][RESULT]
    side_by_side = (
        not builder.spec.maps_entries
        and heads[0].extents[:HEADS] == ()
        and builder.spec.iteration.size == len(heads)
    )
    for size, places in row.run.phases(builder.spec.lanes // len(heads) if side_by_side else 1):
        for place in places:
            vector = weights.load((place - row.run.first) * len(heads), size * len(heads))
            scaled = vector * pick(scale, builder.spec.lanes, range(size * len(heads)))
            out.line(row.entry(place).number).store(scaled, 0, size * len(heads))


def _sum_messages(builder: CpuBuilder, message: Term, row: _Row, heads: list[Views], scale: Expr) -> None:
    spec = builder.spec
    end = let(row.run.count * len(heads))
    builder.own["weights"].store(scale, end, spec.lanes)  # as the weight of one more entry
    weight = View(builder.own["weights"], len(heads), (1, 0, 0))
    block = replace(heads[0].having(_WEIGHT, weight), extents=(len(heads), *heads[0].extents[HEADS + 1 :]))
    for pieces in block.tiles(spec.tile, spec.lanes):
        sums = [Register(spec.accumulator, p.lanes, constant(0, spec.accumulator, p.lanes)) for p in pieces]
        for place in row.run.steps():
            entry = row.entry(place)
            for piece, total in zip(pieces, sums, strict=True):
                weighted = piece.load(_WEIGHT, place - row.run.first) * builder.evaluate(
                    message, piece, entry
                )
                total.set(total.value + weighted)
        for piece, total in zip(pieces, sums, strict=True):
            piece.store(RESULT, row.number, total.value * piece.load(_WEIGHT, row.run.count))


def _zero_rows(builder: CpuBuilder, views: Views) -> None:
    for row in builder.chunk_rows():
        for pieces in views.tiles(builder.spec.tile, builder.spec.lanes):
            for piece in pieces:
                piece.store(RESULT, row, constant(0, builder.spec.accumulator, piece.lanes))
