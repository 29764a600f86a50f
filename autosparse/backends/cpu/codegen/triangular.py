"""The passes of a triangular solve. A row's position is its place in the order of solving."""

from __future__ import annotations

from collections.abc import Iterator
from operator import add
from typing import Any

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import Expr, as_long_as, let, splat, tree, when
from autosparse.backends.codegen.pass_builder import PassBuilder
from autosparse.backends.cpu.codegen.routines import (
    Total,
    announce,
    between,
    draw_turn,
    load,
    places,
    store,
    wait_for,
    zero,
)
from autosparse.backends.cpu.codegen.views import spans, vector_pieces
from autosparse.backends.cpu.routines.triangular import COUNTERS

_VECTORS = 4  # of right-hand sides, that are solved for together


def inspect(k: PassBuilder, args: Any) -> None:
    """Write each row's number of entries in the triangle, and its level if `levels` is given.

    The rows are taken `window` at a time, and each window's levels come after all of the one before.
    """
    lowest, highest, left = k.variable(0), k.variable(-1), k.variable(0)
    for position in between(0, args.size):
        row = _row_at(args, position)
        with when(left.value < 1):
            lowest.set(highest.value + 1)
            left.set(args.window)
        left.set(left.value - 1)
        length, level = k.variable(0), k.variable(lowest.value)
        for _, column in _entries(args, row):
            with when(_is_earlier(args, column, row)):
                length.set(length.value + 1)
                if args.levels:
                    level.set(k.maximum(level.value, args.levels[column] + 1))
        args.lengths[row] = length.value
        if args.levels:
            args.levels[row] = level.value
            highest.set(k.maximum(highest.value, level.value))


def pack(k: PassBuilder, args: Any) -> None:
    """Copy the triangle's entries by position, and sum each row's diagonal."""
    dtype, end = args.values.dtype, k.variable(0)
    for position in between(0, args.size):
        row, diagonal = _row_at(args, position), Total(dtype, zero(dtype))
        for place, column in _entries(args, row):
            with when(_is_earlier(args, column, row)):
                args.columns[end.value] = column
                store(args.factors, end.value, load(args.values, place))
                end.set(end.value + 1)
            with when(T.EQ(column, row)):
                diagonal.set(diagonal.value + load(args.values, place))
        if args.diagonal:
            store(args.diagonal, position, diagonal.value)


def solve(k: PassBuilder, args: Any) -> None:
    size, width, band = (let(args.sizes[n]) for n in range(3))
    args.size = size
    for position in _shared_positions(k, args) if hasattr(args, "needs") else between(0, size):
        row = _row_at(args, position)
        if not args.lanes:
            _solve_row(args, position, row, 1, [(0, 1)])
            continue
        first = 0 if hasattr(args, "needs") else let(k.task * band)
        for start, length in spans(let(k.minimum(band, width - first)), _VECTORS * args.lanes):
            pieces = [(first + start + at, lanes) for at, lanes in vector_pieces(length, args.lanes)]
            _solve_row(args, position, row, width, pieces)


def _solve_row(args: Any, position: Expr, row: Expr, width: Expr, pieces: list[tuple[Expr, int]]) -> None:
    """Solve one row for some vectors of right-hand sides, each given as its start and its lanes."""
    dtype = args.x.dtype
    totals = [Total(dtype, load(args.b, row * width + at, lanes), lanes) for at, lanes in pieces]
    start, stop = let(args.pointers[position]), let(args.pointers[position + 1])
    for size in dict.fromkeys([args.unroll, 1]):  # a batch's products wait for each other less than a chain's
        batches = let((stop - start) // size)
        for batch in between(0, batches):
            entries = [start + batch * size + n for n in range(size)]
            terms = [(load(args.factors, place), let(args.columns[place] * width)) for place in entries]
            for total, (at, lanes) in zip(totals, pieces, strict=True):
                products = [splat(factor, lanes) * load(args.x, line + at, lanes) for factor, line in terms]
                total.set(total.value - tree(add, products))
        start = let(start + batches * size)
    for total, (at, lanes) in zip(totals, pieces, strict=True):
        if args.reciprocals:
            total.set(total.value * splat(load(args.reciprocals, position), lanes))
        store(args.x, row * width + at, total.value, lanes)


def _shared_positions(k: PassBuilder, args: Any) -> Iterator[Expr]:
    """Loop over the chunks that this thread draws, each once the chunks that it needs are done."""
    chunk, done = k.variable(draw_turn(args.counters)), args.counters + COUNTERS // 2
    with as_long_as(chunk.value < args.needs.shape[0]):
        wait_for(done, args.needs[chunk.value])
        yield from places(args.bounds, chunk.value)
        announce(done, 1)
        chunk.set(draw_turn(args.counters))


def _row_at(args: Any, position: Expr) -> Expr:
    if rows := getattr(args, "rows", None):
        return let(rows[position])
    return position if args.lower else let(args.size - 1 - position)


def _entries(args: Any, row: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Loop over a row's places and columns in the direction of solving, so the latest result is read last."""
    start, stop = let(args.indptr[row]), let(args.indptr[row + 1])
    for n in between(0, stop - start):
        place = start + n if args.lower else stop - 1 - n
        yield place, let(args.indices[place])


def _is_earlier(args: Any, column: Expr, row: Expr) -> Expr:
    return column < row if args.lower else column > row
