"""Rows of a sparse times sparse product by expanding, merge sorting and compressing their products."""

from __future__ import annotations

from typing import Any

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import (
    Array,
    Expr,
    as_long_as,
    branch,
    constant,
    i64,
    let,
    splat,
    vector_type,
    when,
)
from autosparse.backends.codegen.pass_builder import PassBuilder
from autosparse.backends.cpu.codegen.routines import Number, Total, between, load, masked, store, zero
from autosparse.backends.cpu.codegen.row_accumulators import ResultRow, b_row_of
from autosparse.backends.cpu.codegen.sorting import LANES, sort
from autosparse.backends.cpu.routines.spgemm_scratch import BATCH
from autosparse.dtypes import COMPLEX

_READ_LANES = 8  # wider loads would touch cache lines that short rows of B do not have


class Listing:
    """The sorted products of those rows of a batch that have at most `most_listed`.

    A product's key is its column, followed by `shift` bits for its place among the row's `products`.
    """

    def __init__(self, k: PassBuilder, args: Any, first_row: Expr, rows: Expr) -> None:
        self._k, self._args = k, args
        self._starts, self._counts = k.local_array(BATCH), k.local_array(BATCH)
        end = k.variable(0)
        for n in between(0, rows):
            self._starts[n] = start = let(end.value)
            self._counts[n] = count = self._list_products(first_row + n, start)
            end.set(start + k.select(count <= args.most_listed, count + LANES - 1 & -LANES, 0))
        for n in between(0, rows):
            with when(self.has(n)):
                sort(k, args.keys + let(self._starts[n]), let(self._counts[n]))

    def has(self, n: Expr) -> Expr:
        return self._counts[n] <= self._args.most_listed

    def fill(self, n: Expr, row: ResultRow) -> Expr:
        """Write the batch's row `n`, by adding up the products of each column. Return its length."""
        args, dtype, start = self._args, self._args.products.dtype, let(self._starts[n])
        place, last, total = self._k.variable(-1), self._k.variable(-1), Total(dtype, zero(dtype))
        products, place_bits = args.products + start, let((i64(1) << args.shift) - 1)
        for at in between(start, start + self._counts[n]):
            key = let(args.keys[at])
            column = let(key >> args.shift)
            is_new = let(i64(last.value < column))
            place.set(place.value + is_new)
            total.set(masked(total.value, is_new - 1) + load(products, key & place_bits))
            row.columns[place.value] = column
            store(row.values, place.value, total.value)
            last.set(column)
        return place.value + 1

    def _list_products(self, row: Expr, first: Expr) -> Expr:
        """List a row's products from `first` on, and return their number. It stops once that is too many."""
        args, count = self._args, self._k.variable(0)
        entry, end = self._k.variable(args.a_indptr[row]), let(args.a_indptr[row + 1])
        with as_long_as(T.And(entry.value < end, count.value <= args.most_listed)):
            b_row = b_row_of(self._k, args, entry.value)
            start, stop = let(args.b_indptr[b_row]), let(args.b_indptr[b_row + 1])
            offset = let(count.value - start)
            count.set(offset + stop)
            with when(count.value <= args.most_listed):
                lists = args.keys + first, args.products + first
                self._list_row(load(args.a_values, entry.value), start, stop, offset, *lists)
            entry.set(entry.value + 1)
        return let(count.value)

    def _list_row(
        self, factor: Number, start: Expr, stop: Expr, offset: Expr, keys: Array, products: Array
    ) -> None:
        """List a row of B times the factor, in whole vectors unless those would read past B's end."""
        args, dtype = self._args, keys.dtype
        has_room = stop + _READ_LANES <= args.b_indices.shape[0]
        for in_vectors in [False] if products.dtype in COMPLEX else branch(has_room):
            lanes, place = _READ_LANES if in_vectors else 1, self._k.variable(start)
            with as_long_as(place.value < stop):
                at, shift = let(place.value + offset), splat(T.cast(args.shift, dtype), lanes)
                columns = T.cast(args.b_indices.load(place.value, lanes), vector_type(dtype, lanes))
                numbers = (
                    T.Ramp(T.cast(at, dtype), constant(1, dtype), lanes) if in_vectors else T.cast(at, dtype)
                )
                keys.store(columns << shift | numbers, at, lanes)
                store(products, at, splat(factor, lanes) * load(args.b_values, place.value, lanes), lanes)
                place.set(place.value + lanes)
