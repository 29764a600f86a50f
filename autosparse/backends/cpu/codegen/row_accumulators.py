"""Ways to gather one row of a sparse times sparse product `C = A @ B`.

All add a column's products in the order of A's entries, and fuse no multiplication with its addition. So a
product on a kept pattern has the same bits as the first.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import (
    Array,
    Expr,
    as_long_as,
    i64,
    let,
    loop,
)
from autosparse.backends.codegen.pass_builder import PassBuilder
from autosparse.backends.cpu.codegen.builder import prefetch
from autosparse.backends.cpu.codegen.routines import (
    Number,
    between,
    load,
    places,
    store,
    unfused,
    zero,
)
from autosparse.backends.cpu.codegen.sorting import sort
from autosparse.dtypes import COMPLEX

_AHEAD = 8  # the entries of A by which a row of B is prefetched
_GOLDEN_RATIO = 0x9E3779B1  # times 2**32, for Fibonacci hashing
_EMPTY = -1


class ResultRow(NamedTuple):
    number: Expr
    columns: Array
    values: Array
    length: Expr = None  # once it is known


def b_row_of(k: PassBuilder, args: Any, entry: Expr) -> Expr:
    """Return the row of B that an entry of A multiplies, and prefetch those of later entries."""
    near, far = (args.a_indices[k.minimum(entry + n * _AHEAD, args.a_indices.shape[0] - 1)] for n in (1, 2))
    later = let(args.b_indptr[near])
    prefetch(args.b_indptr + far)
    prefetch(args.b_indices + later)
    if hasattr(args, "b_values"):
        values = args.b_values + later * (2 if args.b_values.dtype in COMPLEX else 1)
        prefetch(values)
        prefetch(values + 7)  # even a short row often reaches into the next cache line
    return let(args.a_indices[entry])


class Accumulator(ABC):
    """Gives each of a row's columns a slot in `sums`, which holds zeros between rows."""

    def __init__(self, k: PassBuilder, args: Any) -> None:
        self.k, self.args = k, args

    def fill(self, row: ResultRow) -> Expr:
        """Write the row's columns, in order, and its values. Return its length."""
        raise NotImplementedError

    @abstractmethod
    def slot(self, column: Expr) -> Expr: ...

    def open(self, row: ResultRow) -> None:  # noqa: B027
        """Give slots to the columns of a row that has been written."""

    def rewind(self) -> None:  # noqa: B027
        """Prepare for columns that rise from the row's first."""

    def refill(self, row: ResultRow) -> None:
        """Write the values of a row whose columns have been written."""
        self.open(row)
        for entry, b_row in self._b_rows(row.number):
            self._add_row(load(self.args.a_values, entry), b_row)
        self._take_sums(row)

    def slots(self, b_row: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Loop over the places of a row of B, each with its column's slot."""
        self.rewind()
        for place in places(self.args.b_indptr, b_row):
            yield place, self.slot(let(self.args.b_indices[place]))

    def result_slots(self, row: ResultRow) -> Iterator[tuple[Expr, Expr]]:
        self.rewind()
        for place in between(0, row.length):
            yield place, self.slot(let(row.columns[place]))

    def _b_rows(self, row: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Loop over the places of a row of A, each with the row of B that it multiplies."""
        for entry in places(self.args.a_indptr, row):
            yield entry, b_row_of(self.k, self.args, entry)

    def _columns(self, row: Expr) -> Iterator[Expr]:
        """Loop over the column of each of a row's products."""
        for _, b_row in self._b_rows(row):
            for place in places(self.args.b_indptr, b_row):
                yield let(self.args.b_indices[place])

    def _add_row(self, factor: Number, b_row: Expr) -> None:
        for place, slot in self.slots(b_row):
            self._add(slot, factor, place)

    def _add(self, slot: Expr, factor: Number, place: Expr) -> None:
        product = unfused(factor * load(self.args.b_values, place))
        store(self.args.sums, slot, load(self.args.sums, slot) + product)

    def _take_sums(self, row: ResultRow) -> None:
        sums = self.args.sums
        for place, slot in self.result_slots(row):
            store(row.values, place, load(sums, slot))
            store(sums, slot, zero(sums.dtype))


class Hash(Accumulator):
    """An open-addressed `table`, which each row sizes for itself so that it is at most a quarter full."""

    def count(self, row: Expr) -> Expr:
        """Return the number of entries in a row of C."""
        length = self.k.variable(0)
        for _, is_new in self._inserted(row):
            length.set(length.value + is_new)
        return length.value

    def fill(self, row: ResultRow) -> Expr:
        length = self.k.variable(0)
        for column, is_new in self._inserted(row.number):
            row.columns[length.value] = column
            length.set(length.value + is_new)
        sort(self.k, row.columns, length.value)
        self.refill(row._replace(length=length.value))
        return length.value

    def open(self, row: ResultRow) -> None:
        self._new_table(row.length)
        for place, slot in self.result_slots(row):
            self.args.table[slot] = row.columns[place]

    def slot(self, column: Expr) -> Expr:
        """Return the slot that holds the column, or else the empty one where it belongs."""
        table = self.args.table
        slot = self.k.variable((column * i64(_GOLDEN_RATIO) & i64(0xFFFFFFFF)) * self._size >> 32)
        with as_long_as(T.And(T.NE(table[slot.value], column), table[slot.value] > _EMPTY)):
            slot.set(T.Select(slot.value + 1 < self._size, slot.value + 1, i64(0)))
        return let(slot.value)

    def _new_table(self, most: Expr) -> None:
        self._size = let(self.k.minimum(4 * most, self.args.slots))
        for slot in loop(self._size):
            self.args.table[slot] = _EMPTY

    def _inserted(self, row: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Loop over the column of each of a row's products, with 1 if it is new to the table and else 0."""
        args, products = self.args, self.k.variable(0)
        for _, b_row in self._b_rows(row):
            products.set(products.value + args.b_indptr[b_row + 1] - args.b_indptr[b_row])
        self._new_table(products.value)
        for column in self._columns(row):
            slot = self.slot(column)
            yield column, let(i64(args.table[slot] <= _EMPTY))
            args.table[slot] = column


class Merge(Accumulator):
    """A `Listing` writes each row. A column's slot is then its place there, found by walking along it."""

    def open(self, row: ResultRow) -> None:
        self._row = row

    def rewind(self) -> None:
        self._cursor = self.k.variable(0)

    def slot(self, column: Expr) -> Expr:
        with as_long_as(self._row.columns[self._cursor.value] < column):
            self._cursor.set(self._cursor.value + 1)
        return let(self._cursor.value)
