"""The inner loops of a semiring product with a dense vector, whose SIMD vectors run over the entries."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from operator import itemgetter
from typing import cast

import numpy as np

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import (
    HELD_AS,
    Array,
    Expr,
    Register,
    branch,
    constant,
    i64,
    joined,
    let,
    pick,
    tree,
)
from autosparse.backends.cpu.codegen.accumulators import Accumulators, NanCheck, combine, store
from autosparse.backends.cpu.codegen.arithmetic import Arithmetic
from autosparse.backends.cpu.codegen.builder import CpuBuilder, prefetch
from autosparse.backends.cpu.codegen.lookup import look_up
from autosparse.backends.cpu.codegen.mirrored import MirroredBlocks
from autosparse.backends.cpu.codegen.row_block import RowBlock, Run
from autosparse.backends.cpu.codegen.values import ValueReader
from autosparse.backends.cpu.codegen.views import Views, vector_pieces
from autosparse.backends.cpu.plan import CpuSpec
from autosparse.formats.walk import Column, Step
from autosparse.ops.formulas import Reduction
from autosparse.ops.iteration import RESULT
from autosparse.ops.terms import VALUE
from autosparse.runtime.arrays import CACHE_LINE

_PREFETCH_BYTES = 4096
_ROWS_AHEAD, _SORTED_ROWS_AHEAD = 256, 2048

Lanes = tuple[int, ...]  # the row of the row block that each lane of a vector adds to
Partial = tuple[Lanes, Expr]


def multiply_row_block(
    values: ValueReader, builder: CpuBuilder, row_block: RowBlock, views: Views, nan_check: NanCheck
) -> None:
    [dense] = (views[name].array for name, o in builder.spec.formula.operands.items() if o.index == "column")
    if builder.spec.prefetch_vectors:
        _prefetch_vectors(builder, row_block, dense, views[RESULT].array)
    partials = []
    for run in row_block.runs:
        mirrored = None
        if run.step.is_mirrored and builder.spec.mirrors:
            mirrored = MirroredBlocks(builder, row_block, dense, views[RESULT].array, nan_check)
        partials += _sum_run(builder, values, run, dense, mirrored)
    sums = _fold(builder.spec, partials)
    nan_check.see([(total, len(rows)) for rows, total in sums])
    if (
        builder.spec.maps_rows
        or builder.finishes_at_once
        or not _in_row_order(sums)
        or len(row_block.rows) == 1
    ):
        _store_each_row(builder, row_block, sums, views)
        return
    for is_full in branch(row_block.rows[0] + len(row_block.rows) <= builder.rows):
        if is_full:
            for rows, total in sums:
                store(builder.spec, views[RESULT].array + (row_block.rows[0] + rows[0]), total, len(rows))
        else:
            _store_each_row(builder, row_block, sums, views)


def _sum_run(
    builder: CpuBuilder, values: ValueReader, run: Run, dense: Array, mirrored: MirroredBlocks | None
) -> list[Partial]:
    """Return a run's partial sums. An unrolled batch of steps is one wide step, so CSR fills vectors too."""
    spec, partials = builder.spec, []
    identity = cast(Reduction, spec.formula).start.value
    for size, steps in run.phases(spec.unroll):
        step = _repeated(run.step, size)
        pieces = vector_pieces(step.values, spec.lanes)
        sums = [Register(spec.accumulator, n, constant(identity, spec.accumulator, n)) for _, n in pieces]
        for at in steps:
            if spec.prefetch_matrix and size == spec.unroll:
                _prefetch_matrix(builder, values.stored, run, at, step)
            for n in range(size if spec.prefetch else 0):
                for column in builder.later_columns(run, at + n):
                    for array in [dense, mirrored.result] if mirrored else [dense]:
                        prefetch(array + column)
            for (start, lanes), total in zip(pieces, sums, strict=True):
                operand = _read(builder, dense, run, at, step.columns[start : start + lanes])
                message = _message(builder, values, run.slot_at(at) + start, operand, lanes)
                total.set(_combined(spec, lanes, [total.value, message]))
            if mirrored:
                for n in range(size):
                    mirrored.add(values, run, at + n)
        partials += [
            (tuple(step.rows[at : at + n]), s.value) for (at, n), s in zip(pieces, sums, strict=True)
        ]
    return partials


def _message(builder: CpuBuilder, values: ValueReader, slot: Expr, operand: Expr, lanes: int) -> Expr:
    """Return the messages of so many slots. Padding gives the identity."""
    formula, arithmetic = cast(Reduction, builder.spec.formula), Arithmetic(builder.spec.accumulator, lanes)
    message = arithmetic.evaluate(
        formula.message, lambda leaf: values.load(slot, lanes) if leaf.name == VALUE.name else operand
    )
    if not builder.spec.masks:
        return message
    is_real = builder.own["entries"].load(slot, lanes) >= constant(0, "int32", lanes)
    return T.Select(is_real, message, arithmetic.constant(formula.start.value))


def _combined(spec: CpuSpec, lanes: int, values: Sequence[Expr]) -> Expr:
    return tree(partial(combine, cast(Reduction, spec.formula), spec.accumulator, lanes), values)


def _prefetch_matrix(builder: CpuBuilder, values: Array | None, run: Run, at: Expr, step: Step) -> None:
    """Prefetch the values and indices of a later step. The processor's own prefetcher stops at each page."""
    arrays = [(run.indices_at(at), step.indices)]
    if values:
        arrays.append((values + run.slot_at(at), step.values))
    if step.window:
        arrays.append((builder.own["offsets"] + run.slot_at(at), step.values))
    for array, count in arrays:
        itemsize = np.dtype(HELD_AS.get(array.dtype, array.dtype)).itemsize
        for byte in range(0, count * itemsize, CACHE_LINE):
            prefetch(array + (_PREFETCH_BYTES + byte) // itemsize)


def _prefetch_vectors(builder: CpuBuilder, row_block: RowBlock, dense: Array, result: Array) -> None:
    """Prefetch what later rows will be the first to touch, if the entries lie along diagonals.

    Rows that are sorted by length jump about, so then both vectors are fetched along the main diagonal.
    """
    spec, height = builder.spec, len(row_block.rows)
    if spec.maps_rows:
        ahead = builder.first_row + row_block.number * height + _SORTED_ROWS_AHEAD
        arrays = [dense + ahead, result + ahead]
    else:
        run = row_block.runs[0]
        last = run.indices_at(run.first + run.count)
        arrays = [dense + (last[T.max(i64(-1), -i64(last.start))] + _ROWS_AHEAD)]
        if not spec.stream:
            arrays.append(result + (row_block.rows[0] + _ROWS_AHEAD))
    for array, row in product(arrays, range(0, height, CACHE_LINE // spec.itemsize)):
        prefetch(array + row)


def _repeated(step: Step, times: int) -> Step:
    def later(column: Column, steps: int) -> Column:
        stored = None if column.stored_offset is None else column.stored_offset + steps * step.values
        return Column(column.index + steps * step.indices, column.offset, stored)

    columns = [later(column, n) for n in range(times) for column in step.columns]
    return Step(step.indices * times, step.rows * times, columns, step.window)


def _read(builder: CpuBuilder, dense: Array, run: Run, step: Expr, columns: Sequence[Column]) -> Expr:
    """Load the dense vector at these columns, by the cheapest loads that their shape allows."""
    indices, first = run.indices_at(step), columns[0]
    if run.step.window:
        offsets = builder.own["offsets"] + run.slot_at(step)
        return _read_windows(builder, dense, indices, offsets, run.step.window, columns)
    if all(column.index == first.index for column in columns):
        low, high = min(c.offset for c in columns), max(c.offset for c in columns)
        span = dense.load(indices[first.index] + low, high - low + 1)
        return pick(span, high - low + 1, [column.offset - low for column in columns])
    # Scalar loads: the hardware gather took 1.2 to 1.7 times as long on Zen 3.
    loaded = _load_indices(indices, sorted({column.index for column in columns}))
    return joined([dense.load(loaded[column.index] + column.offset) for column in columns], 1)


def _load_indices(indices: Array, numbers: list[int]) -> dict[int, Expr]:
    """Load these indices by 64-bit words where they fill one, since loads limit a scattered product."""
    bits = 8 * np.dtype(indices.dtype).itemsize
    loaded: dict[int, Expr] = {}
    for first in numbers:
        if first in loaded:
            continue
        together = range(first, first + 64 // bits)
        if len(together) == 1 or not set(together) <= set(numbers):
            loaded[first] = indices[first]
            continue
        word = T.reinterpret("uint64", let(T.call_extern("int64", "index_word", indices.address(first))))
        for place, number in enumerate(together):
            loaded[number] = i64(word >> T.uint64(place * bits) & T.uint64(2**bits - 1))
    return loaded


def _read_windows(
    builder: CpuBuilder, dense: Array, indices: Array, offsets: Array, size: int, columns: Sequence[Column]
) -> Expr:
    """Load columns that have stored offsets: all at once if they share a window, and otherwise by halves."""
    first, lanes = columns[0], len(columns)
    window = dense + (indices[first.index] + first.offset)
    if first.stored_offset is None and lanes == 1:
        return window.load()
    if (start := first.stored_offset) is not None and all(
        column == replace(first, stored_offset=start + n) for n, column in enumerate(columns)
    ):
        return look_up(builder.spec.device, window, size, offsets + start, lanes)
    halves = columns[: lanes // 2], columns[lanes // 2 :]
    return joined(
        [_read_windows(builder, dense, indices, offsets, size, half) for half in halves], lanes // 2
    )


def _fold(spec: CpuSpec, partials: list[Partial]) -> list[Partial]:
    """Combine partial sums as far as whole vectors allow, so that few lanes are left to take out."""
    alike: dict[Lanes, list[Expr]] = defaultdict(list)
    for rows, value in partials:
        alike[rows].append(value)
    folded = []
    while alike:
        rows = max(alike, key=len)
        total = let(_combined(spec, len(rows), alike.pop(rows)))
        lanes = range(len(rows))
        halves = (lanes[: len(rows) // 2], lanes[len(rows) // 2 :]), (lanes[::2], lanes[1::2])
        for left, right in halves:
            if (narrow := tuple(rows[n] for n in left)) == tuple(rows[n] for n in right):
                alike[narrow] += [pick(total, len(rows), left), pick(total, len(rows), right)]
                break
        else:
            folded.append((rows, total))
    return sorted(folded, key=itemgetter(0))


def _in_row_order(sums: list[Partial]) -> bool:
    rows = [row for lanes, _ in sums for row in lanes]
    return rows == list(range(len(rows)))


def _store_each_row(builder: CpuBuilder, row_block: RowBlock, sums: list[Partial], views: Views) -> None:
    results = Accumulators(builder, [views], len(row_block.rows))
    results.resume(row_block)
    for n, [result] in enumerate(results.registers):
        lanes = [
            pick(total, len(rows), [at]) for rows, total in sums for at, row in enumerate(rows) if row == n
        ]
        result.set(_combined(builder.spec, 1, lanes if row_block.resumes is None else [*lanes, result.value]))
    results.store(row_block.rows, finish=builder.finishes_at_once)
