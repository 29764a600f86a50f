"""The three ways to gather one row of a sparse times sparse product `C = A @ B`.

All add a column's products in the order of A's entries, and fuse no multiplication with its addition. So a
product on a kept pattern has the same bits as the first.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import (
    Array,
    Expr,
    Register,
    as_long_as,
    branch,
    constant,
    i64,
    let,
    loop,
    pick,
    splat,
    vector_type,
    when,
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
from autosparse.backends.cpu.codegen.sorting import LANES, sort
from autosparse.backends.cpu.routines.spgemm import WORD
from autosparse.dtypes import COMPLEX
from autosparse.matrix.pattern import MAX_SIZE

_BITS_AT_ONCE = 4  # which are listed without asking whether a word has so many
_LONG_ROW = 32  # entries
_AHEAD = 8  # the entries of A by which a row of B is prefetched
_GOLDEN_RATIO = 0x9E3779B1  # times 2**32, for Fibonacci hashing
_EMPTY, _SET = -1, 0xFF


class ResultRow(NamedTuple):
    number: Expr
    columns: Array
    values: Array
    length: Expr = None  # once it is known


def accumulator_for(k: PassBuilder, args: Any) -> Accumulator:
    classes: dict[str, Any] = {"dense": Dense, "hash": Hash, "merge": Merge}
    return classes[args.accumulator](k, args)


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


def bit_of(column: Expr) -> Expr:
    return T.uint64(1) << T.cast(column & (WORD - 1), "uint64")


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


class Dense(Accumulator):
    """A slot for every column. No branch depends on whether a column is new, since none could be predicted.

    The row's columns are marked, and then read in order. `marks` has a byte for each or, if B is compressed,
    a bit. `touched` has a byte for each word of them.
    """

    def __init__(self, k: PassBuilder, args: Any) -> None:
        super().__init__(k, args)
        self._is_compressed = hasattr(args, "word_bits")

    def slot(self, column: Expr) -> Expr:
        return column

    def count(self, row: Expr) -> Expr:
        """Return the number of entries in a row of C."""
        for _, b_row in self._marked_rows(row):
            for word, bits in self._words(b_row) if self._is_compressed else ():
                self._mark_word(word, bits)
            for _ in () if self._is_compressed else self._marked_columns(b_row):
                pass
        length = self.k.variable(0)
        for _, bits in self._take_marks():
            length.set(length.value + i64(T.popcount(bits.value)))
        return length.value

    def fill(self, row: ResultRow) -> Expr:
        for entry, b_row in self._marked_rows(row.number):
            factor = load(self.args.a_values, entry)
            if self._is_compressed:
                self._add_row(factor, b_row)
                for word, bits in self._words(b_row):
                    self._mark_word(word, bits)
            else:
                for place, column in self._marked_columns(b_row):
                    self._add(column, factor, place)
        length = self.k.variable(0)
        for word, bits in self._take_marks():
            end = let(length.value + i64(T.popcount(bits.value)))
            self._list_bits(bits, word * WORD, row.columns, length, end)
            length.set(end)
        self._take_sums(row._replace(length=length.value))
        return length.value

    def _list_bits(self, bits: Register, first: Expr, columns: Array, length: Any, end: Expr) -> None:
        """Append a word's columns, up to place `end`. Up to 64 places after that are overwritten."""
        if not self.args.compresses_bytes:
            with as_long_as(length.value < end):
                for n in range(_BITS_AT_ONCE):
                    columns[length.value + n] = first + _take_lowest(bits)
                length.set(length.value + _BITS_AT_ONCE)
            return
        numbers = T.cast(T.Ramp(T.int32(0), T.int32(1), WORD), vector_type("int8", WORD))
        is_set = T.call_extern(vector_type("bool", WORD), "bits_as_lanes", bits.value)
        set_bits = let(
            T.call_llvm_intrin("int8x64", "llvm.x86.avx512.mask.compress", numbers, numbers, is_set)
        )
        for start in range(0, WORD, LANES):
            with when(start == 0 or length.value + LANES < end):
                listed = T.cast(
                    pick(set_bits, WORD, range(start, start + LANES)), vector_type("int32", LANES)
                )
                columns.store(listed + splat(T.cast(first, "int32"), LANES), length.value + start, LANES)

    def _marked_rows(self, row: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Loop as `_b_rows` does, and note between which columns the marks will be."""
        args, k = self.args, self.k
        self._lowest, self._highest = k.variable(MAX_SIZE), k.variable(0)
        for entry, b_row in self._b_rows(row):
            start, stop = let(args.b_indptr[b_row]), let(args.b_indptr[b_row + 1])
            with when(start < stop):
                self._lowest.set(k.minimum(self._lowest.value, args.b_indices[start]))
                self._highest.set(k.maximum(self._highest.value, args.b_indices[stop - 1]))
                yield entry, b_row

    def _marked_columns(self, b_row: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Loop as `slots` does, and mark the columns. A row of B that is in most words touches all at once."""
        args, start, stop = self.args, let(self.args.b_indptr[b_row]), let(self.args.b_indptr[b_row + 1])
        first = let(args.b_indices[start] // WORD)
        words = let(args.b_indices[stop - 1] // WORD + 1 - first)
        for is_in_most in branch(stop - start >= self.k.maximum(words // 2, _LONG_ROW)):
            for word in loop(words) if is_in_most else ():
                args.touched[first + word] = _SET
            for place, column in self.slots(b_row):
                yield place, column
                args.marks[column] = _SET
                if not is_in_most:
                    args.touched[column // WORD] = _SET

    def _mark_word(self, word: Expr, bits: Expr) -> None:
        self.args.marks.store(self.args.marks.load(word) | bits, word)
        self.args.touched[word] = _SET

    def _take_marks(self) -> Iterator[tuple[Expr, Register]]:
        """Loop in order over the words that have marks, each with its bits, and clear them."""
        marks = self.args.marks
        for scan in between(self._lowest.value // WORD**2, self._highest.value // WORD**2 + 1):
            words = _take_flags(self.args.touched + scan * WORD)
            with as_long_as(words.value > T.uint64(0)):
                word = let(scan * WORD + _take_lowest(words))
                if self._is_compressed:
                    bits = Register("uint64", 1, marks.load(word))
                    marks.store(T.uint64(0), word)
                else:
                    bits = _take_flags(marks + word * WORD)
                yield word, bits

    def _words(self, b_row: Expr) -> Iterator[tuple[Expr, Expr]]:
        for place in places(self.args.word_spans, 2 * b_row):
            yield let(self.args.word_numbers[place]), let(self.args.word_bits.load(place))

    def _add_row(self, factor: Number, b_row: Expr) -> None:
        """Add a row of B, by blocks unless the factor would make NaN of their padding."""
        args, width = self.args, self.args.block_width
        for by_blocks in (
            branch(T.abs(factor) < constant(math.inf, args.sums.dtype)) if width > 1 else [False]
        ):
            if not by_blocks:
                super()._add_row(factor, b_row)
                continue
            for block in places(args.block_spans, 2 * b_row):
                sums = args.sums + let(args.block_numbers[block] * width)
                products = unfused(splat(factor, width) * args.block_values.load(block * width, width))
                sums.store(sums.load(0, width) + products, 0, width)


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


def _take_flags(flags: Array) -> Register:
    """Return a bit for each of the next 64 bytes that is set, and clear those."""
    return Register("uint64", 1, T.call_extern("uint64", "take_flags", flags.address()))


def _take_lowest(bits: Register) -> Expr:
    """Clear the lowest set bit, and return its number."""
    lowest = let(T.call_extern("int64", "lowest_bit", bits.value))
    bits.set(bits.value & (bits.value - T.uint64(1)))
    return lowest
