"""The passes of a sparse times sparse product `C = A @ B`. Task `t` takes the rows from `bounds[t]`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import Array, Expr, Register, i64, let, when
from autosparse.backends.codegen.pass_builder import PassBuilder
from autosparse.backends.cpu.codegen.routines import Total, load, places, store, zero
from autosparse.backends.cpu.codegen.row_accumulators import ResultRow, accumulator_for, bit_of
from autosparse.backends.cpu.routines.spgemm import WORD


def count(k: PassBuilder, args: Any) -> None:
    """Store each row's length after its pointer, and the task's total after its start.

    A thread counts no further once it has found more than the limit.
    """
    accumulator, total = accumulator_for(k, args), k.variable(0)
    allowed = let(args.limit - args.found[k.thread])
    for row in places(args.bounds, k.task):
        with when(total.value <= allowed):
            args.c_indptr[row + 1] = length = let(accumulator.count(row))
            total.set(total.value + length)
    args.task_starts[k.task + 1] = total.value
    args.found[k.thread] += total.value


def fill(k: PassBuilder, args: Any) -> Expr:
    """Write the columns and the values, and turn the lengths into pointers. Return 1 if a value is zero."""
    accumulator, end = accumulator_for(k, args), k.variable(args.task_starts[k.task])
    for row in places(args.bounds, k.task):
        start, length = let(end.value), let(args.c_indptr[row + 1])
        end.set(start + length)
        args.c_indptr[row + 1] = end.value
        with when(length > 0):
            accumulator.fill(ResultRow(row, start, length))
    return accumulator.has_zero.value


def refill(k: PassBuilder, args: Any) -> None:
    """Write the values, for columns that are known."""
    accumulator = accumulator_for(k, args)
    for row in _known_rows(k, args):
        accumulator.refill(row)


def left_gradient(k: PassBuilder, args: Any) -> None:
    """Write A's values: for entry (i, k), the dot product of row i of C and row k of B."""
    accumulator, dtype = accumulator_for(k, args), args.c_values.dtype
    for row in _known_rows(k, args):
        accumulator.open(row)
        for place, slot in accumulator.result_slots(row):
            store(accumulator.sums, slot, load(args.c_values, place))
        for entry in places(args.a_indptr, row.number):
            dot = Total(dtype, zero(dtype))
            for place, slot in accumulator.slots(let(args.a_indices[entry])):
                dot.set(dot.value + load(accumulator.sums, slot) * load(args.b_values, place))
            store(args.a_values, entry, dot.value)


def compress(k: PassBuilder, args: Any) -> None:
    """Write each of B's rows as the nonzero words of its bitmap."""
    bits = Register("uint64", 1, T.uint64(0))
    for place, word, is_new in _grouped(k, args, WORD, args.word_spans, args.word_numbers):
        bits.set(T.Select(is_new, T.uint64(0), bits.value) | bit_of(args.b_indices[place]))
        args.word_bits.store(bits.value, word)


def pack_blocks(k: PassBuilder, args: Any) -> None:
    """Write each of B's rows as aligned blocks of columns, padded with zeros."""
    width, dtype = args.block_width, args.b_values.dtype
    values, lanes = Register(dtype, width, zero(dtype, width)), T.Ramp(T.int32(0), T.int32(1), width)
    for place, block, is_new in _grouped(k, args, width, args.block_spans, args.block_numbers):
        is_here = T.EQ(lanes, T.Broadcast(args.b_indices.load(place) & (width - 1), width))
        added = T.Select(is_here, T.Broadcast(args.b_values.load(place), width), zero(dtype, width))
        is_kept = T.Broadcast(T.Not(is_new), width)
        values.set(T.Select(is_kept, values.value, zero(dtype, width)) + added)
        args.block_values.store(values.value, block * width, width)


def _known_rows(k: PassBuilder, args: Any) -> Iterator[ResultRow]:
    for row in places(args.bounds, k.task):
        start = let(args.c_indptr[row])
        yield ResultRow(row, start, let(args.c_indptr[row + 1] - start))


def _grouped(
    k: PassBuilder, args: Any, size: int, spans: Array, numbers: Array
) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Loop over B's entries, with the place of each one's group of columns and whether it starts that.

    A task's groups start where its entries do, so no pass has to count them first.
    """
    end = k.variable(args.b_indptr[args.bounds[k.task]])
    for row in places(args.bounds, k.task):
        spans[2 * row], last = end.value, k.variable(-1)
        for place in places(args.b_indptr, row):
            number = let(args.b_indices[place] >> (size.bit_length() - 1))
            is_new = let(i64(T.NE(number, last.value)))
            end.set(end.value + is_new)
            last.set(number)
            numbers[end.value - 1] = number
            yield place, let(end.value - 1), is_new > 0
        spans[2 * row + 1] = end.value
