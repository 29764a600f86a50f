"""The passes of a sparse times sparse product `C = A @ B`. Share `t` has the rows from `bounds[t]`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import Array, Expr, Register, as_long_as, branch, i64, let, loop, when
from autosparse.backends.codegen.pass_builder import PassBuilder
from autosparse.backends.cpu.codegen.dense_accumulator import Dense, bit_of
from autosparse.backends.cpu.codegen.listing import Listing
from autosparse.backends.cpu.codegen.routines import (
    Total,
    announce,
    between,
    draw_turn,
    is_zero,
    load,
    places,
    store,
    wait_for,
    zero,
)
from autosparse.backends.cpu.codegen.row_accumulators import Accumulator, Hash, Merge, ResultRow
from autosparse.backends.cpu.routines.spgemm_scratch import BATCH, SCRATCH, WORD, ZEROED
from autosparse.matrix.pattern import MAX_SIZE

_ACCUMULATORS: dict[str, Callable[..., Accumulator]] = {"dense": Dense, "hash": Hash, "merge": Merge}


def count_products(k: PassBuilder, args: Any) -> None:
    """Write the number of products in each share, after its place. A task takes several shares."""
    shares = args.bounds.shape[0] - 1
    for share in between(shares * k.task // args.tasks, shares * (k.task + 1) // args.tasks):
        total = k.variable(0)
        for entry in between(args.a_indptr[args.bounds[share]], args.a_indptr[args.bounds[share + 1]]):
            b_row = let(args.a_indices[entry])
            total.set(total.value + args.b_indptr[b_row + 1] - args.b_indptr[b_row])
        args.counts[share + 1] = total.value


def count_entries(k: PassBuilder, args: Any) -> None:
    """Add the task's entries to those that its thread has `found`, until they are over the limit."""
    _take_scratch(k, args)
    accumulator = Dense(k, args) if args.accumulator == "dense" else Hash(k, args)
    total = k.variable(args.found[k.thread])
    for row in places(args.bounds, k.task):
        with when(total.value <= MAX_SIZE):
            total.set(total.value + accumulator.count(row))
    args.found[k.thread] = total.value


def fill(k: PassBuilder, args: Any) -> Expr:
    """Write all of C, and return 1 if a value is zero.

    A share's place in C is known only once all shares before it have told their `lengths`, plus one. So it is
    staged in the thread's cache, and copied out after the thread's next share, when those are usually done.
    """
    _take_scratch(k, args)
    shares, half = args.bounds.shape[0] - 1, k.variable(0)
    waiting, has_zero = k.variable(-1), k.variable(0)
    summed, start = k.variable(0), k.variable(0)  # so many shares have so many entries
    is_at_work = k.variable(1)
    with as_long_as(is_at_work.value > 0):
        share = let(draw_turn(args.turns))
        is_at_work.set(i64(share < shares))
        with when(share < shares):
            announce(args.lengths + share, _stage(k, args, share, let(half.value)) + 1)
        half.set(args.staging_half - half.value)
        with when(waiting.value >= 0):
            for earlier in between(summed.value, waiting.value):
                wait_for(args.lengths + earlier, 1)
                start.set(start.value + args.lengths[earlier] - 1)
            summed.set(waiting.value)
            _copy_out(args, let(waiting.value), let(half.value), let(start.value), has_zero)
        waiting.set(share)
    return has_zero.value


def _stage(k: PassBuilder, args: Any, share: Expr, first: Expr) -> Expr:
    """Write a share's entries to the staging arrays from `first` on, and return their number."""
    length = k.variable(0)
    for row, fill_row in _rows_to_fill(k, args, let(args.bounds[share]), let(args.bounds[share + 1])):
        staged = (array + let(first + length.value) for array in (args.staged_columns, args.staged_values))
        length.set(length.value + let(fill_row(ResultRow(row, *staged))))
        args.c_indptr[row + 1] = length.value
    return length.value


def _rows_to_fill(
    k: PassBuilder, args: Any, start: Expr, stop: Expr
) -> Iterator[tuple[Expr, Callable[[ResultRow], Expr]]]:
    """Loop over rows, each with the function that writes it and returns its length.

    Those that are short enough to merge are listed and sorted a batch at a time. Each step of one row waits
    for the step before, but the processor can overlap several rows.
    """
    accumulator = _ACCUMULATORS[args.accumulator](k, args)
    if not hasattr(args, "most_listed"):
        yield from ((row, accumulator.fill) for row in between(start, stop))
        return
    for batch in between(0, (stop - start + BATCH - 1) // BATCH):
        first = let(start + batch * BATCH)
        rows = let(k.minimum(stop - first, BATCH))
        listing = Listing(k, args, first, rows)
        for n in between(0, rows):
            for is_listed in [True] if args.accumulator == "merge" else branch(listing.has(n)):
                yield first + n, partial(listing.fill, n) if is_listed else accumulator.fill


def _copy_out(args: Any, share: Expr, first: Expr, start: Expr, has_zero: Register) -> None:
    """Move a share from `first` in the staging arrays to `start` in C, and note whether a value is zero."""
    first_row = let(args.bounds[share])
    for n in loop(args.bounds[share + 1] - first_row):
        args.c_indptr[first_row + n + 1] += start
    for n in loop(let(args.lengths[share] - 1)):
        args.c_indices.store(args.staged_columns.load(first + n), start + n)
        store(args.c_values, start + n, value := load(args.staged_values, first + n))
        has_zero.set(has_zero.value | i64(is_zero(value)))


def refill(k: PassBuilder, args: Any) -> None:
    """Write the values, for columns that are known."""
    _take_scratch(k, args)
    for row in _known_rows(k, args):
        _ACCUMULATORS[args.accumulator](k, args).refill(row)


def left_gradient(k: PassBuilder, args: Any) -> None:
    """Write A's values: for entry (i, k), the dot product of row i of C and row k of B."""
    _take_scratch(k, args)
    accumulator, dtype = _ACCUMULATORS[args.accumulator](k, args), args.c_values.dtype
    for row in _known_rows(k, args):
        accumulator.open(row)
        for place, slot in accumulator.result_slots(row):
            store(args.sums, slot, load(row.values, place))
        for entry in places(args.a_indptr, row.number):
            dot = Total(dtype, zero(dtype))
            for place, slot in accumulator.slots(let(args.a_indices[entry])):
                dot.set(dot.value + load(args.sums, slot) * load(args.b_values, place))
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


def _take_scratch(k: PassBuilder, args: Any) -> None:
    """Replace each scratch array by the thread's part of it. Its first task clears those that need it."""
    is_first = let(1 - args.is_ready[k.thread])
    args.is_ready[k.thread] = 1
    for name in filter(vars(args).get, SCRATCH):
        length = let(getattr(args, name).shape[0] // args.is_ready.shape[0])
        setattr(args, name, own := getattr(args, name) + let(k.thread * length))
        for n in loop(length * is_first) if name in ZEROED else ():
            store(own, n, zero(own.dtype))


def _known_rows(k: PassBuilder, args: Any) -> Iterator[ResultRow]:
    for row in places(args.bounds, k.task):
        start = let(args.c_indptr[row])
        yield ResultRow(
            row, args.c_indices + start, args.c_values + start, let(args.c_indptr[row + 1] - start)
        )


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
