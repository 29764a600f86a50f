"""The three ways to gather one row of a sparse times sparse product `C = A @ B`."""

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
    splat,
    when,
)
from autosparse.backends.codegen.pass_builder import PassBuilder
from autosparse.backends.cpu.codegen.routines import between, is_zero, load, places, store, zero
from autosparse.backends.cpu.routines.spgemm import WORD
from autosparse.matrix.pattern import MAX_SIZE

_LANES = 16  # of `count_true`
_SHORT_ROWS = (_LANES, 2 * _LANES, 4 * _LANES)  # the lengths up to which a row is sorted in registers
_BITS_AT_ONCE = 4  # which are listed without asking whether a word has so many
_GOLDEN_RATIO = 0x9E3779B1  # times 2**32, for Fibonacci hashing
_EMPTY = -1


class ResultRow(NamedTuple):
    number: Expr
    start: Expr
    length: Expr


def accumulator_for(k: PassBuilder, args: Any) -> Accumulator:
    classes: dict[str, Any] = {"dense": Dense, "hash": Hash, "merge": Merge}
    return classes[args.accumulator](k, args)


def bit_of(column: Expr) -> Expr:
    return T.uint64(1) << T.cast(column & (WORD - 1), "uint64")


class Accumulator(ABC):
    """Gives each of a row's columns a slot in `sums`, which holds zeros between rows."""

    def __init__(self, k: PassBuilder, args: Any) -> None:
        self.k, self.args, self.has_zero = k, args, k.variable(0)
        own = let(k.thread * args.room)
        self.sums, self.listed, self.keys = args.sums + own, args.listed + own, args.keys + own
        with when(args.is_ready[k.thread] < 1):
            args.is_ready[k.thread] = 1
            self.clear()

    def clear(self) -> None:
        """Prepare the thread's scratch arrays, before its first task."""
        if hasattr(self.args, "c_values"):
            self._set_to_zero(self.sums, self.args.room)

    @abstractmethod
    def count(self, row: Expr) -> Expr:
        """Return the number of entries in a row of C."""

    @abstractmethod
    def fill(self, row: ResultRow) -> None:
        """Write the row's columns, in order, and its values."""

    @abstractmethod
    def slot(self, column: Expr) -> Expr: ...

    def open(self, row: ResultRow) -> None:  # noqa: B027
        """Give slots to the columns of a row that has been written."""

    def rewind(self) -> None:  # noqa: B027
        """Prepare for columns that rise from the row's first."""

    def refill(self, row: ResultRow) -> None:
        """Write the values of a row whose columns have been written."""
        self.open(row)
        self._add_products(row.number)
        for place, slot in self.result_slots(row):
            self._take(slot, place)

    def slots(self, b_row: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Loop over the places of a row of B, each with its column's slot."""
        self.rewind()
        for place in places(self.args.b_indptr, b_row):
            yield place, self.slot(let(self.args.b_indices[place]))

    def result_slots(self, row: ResultRow) -> Iterator[tuple[Expr, Expr]]:
        self.rewind()
        for place in between(row.start, row.start + row.length):
            yield place, self.slot(let(self.args.c_indices[place]))

    def _b_rows(self, row: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Loop over the places of a row of A, each with the row of B that it multiplies."""
        for entry in places(self.args.a_indptr, row):
            yield entry, let(self.args.a_indices[entry])

    def _columns(self, row: Expr) -> Iterator[Expr]:
        """Loop over the column of each of a row's products."""
        for _, b_row in self._b_rows(row):
            for place in places(self.args.b_indptr, b_row):
                yield let(self.args.b_indices[place])

    def _add_products(self, row: Expr) -> None:
        for entry, b_row in self._b_rows(row):
            self._add_row(load(self.args.a_values, entry), b_row)

    def _add_row(self, factor: Any, b_row: Expr) -> None:
        for place, slot in self.slots(b_row):
            self._add(slot, factor, place)

    def _add(self, slot: Expr, factor: Any, place: Expr) -> None:
        store(self.sums, slot, load(self.sums, slot) + factor * load(self.args.b_values, place))

    def _take(self, slot: Expr, place: Expr) -> None:
        """Move a sum to its place in C."""
        total = load(self.sums, slot)
        store(self.args.c_values, place, total)
        store(self.sums, slot, zero(self.sums.dtype))
        self.has_zero.set(self.has_zero.value | i64(is_zero(total)))

    def _fill_from(self, columns: Array, row: ResultRow) -> None:
        for n in between(0, row.length):
            self.args.c_indices[row.start + n] = columns[n]
        self.refill(row)

    def _set_to_zero(self, array: Array, length: Expr) -> None:
        for n in loop(length):
            store(array, n, zero(array.dtype))


class Dense(Accumulator):
    """A slot for every column. No branch depends on whether a column is new, since none could be predicted.

    A short row's columns are listed and then sorted. A long row's are set in a bitmap, which is read in
    order, and `touched` has a byte for each of its words. `keys` holds the last row that each column or word
    was seen in.
    """

    def __init__(self, k: PassBuilder, args: Any) -> None:
        own = let(k.thread * (args.room // WORD))
        self.bits, self.touched = args.bits + own, args.touched + own
        self.is_compressed = hasattr(args, "word_bits")
        super().__init__(k, args)

    def clear(self) -> None:
        super().clear()
        if hasattr(self.args, "task_starts"):  # the pass looks for columns
            words = self.args.room // WORD
            self._set_to_zero(self.keys, words if self.is_compressed else self.args.room)
            self._set_to_zero(self.bits, words)
            self._set_to_zero(self.touched, words)

    def slot(self, column: Expr) -> Expr:
        return column

    def count(self, row: Expr) -> Expr:
        length = self.k.variable(0)
        if not self.is_compressed:
            for column in self._columns(row):
                length.set(length.value + self._is_new(column, row))
            return length.value
        for _, b_row in self._b_rows(row):
            for word, bits in self._words(b_row):
                before = let(self.bits.load(word) & T.reinterpret("uint64", self._is_new(word, row) - 1))
                self.bits.store(before | bits, word)
                length.set(length.value + i64(T.popcount(bits & ~before)))
        return length.value

    def fill(self, row: ResultRow) -> None:
        for is_short in [False] if self.is_compressed else branch(row.length <= _SHORT_ROWS[-1]):
            if is_short:
                self._fill_short(row)
            else:
                self._fill_long(row)

    def _is_new(self, key: Expr, row: Expr) -> Expr:
        """Return 1 the first time that a row meets this column or word, and then 0."""
        is_new = let(i64(T.NE(self.keys.load(key), T.cast(row + 1, "int32"))))
        self.keys[key] = row + 1
        return is_new

    def _fill_short(self, row: ResultRow) -> None:
        length = self.k.variable(0)
        for entry, b_row in self._b_rows(row.number):
            factor = load(self.args.a_values, entry)
            for place, column in self.slots(b_row):
                self._add(column, factor, place)
                self.listed[length.value] = column
                length.set(length.value + self._is_new(column, row.number))
        self._take_sorted(row, _SHORT_ROWS)

    def _take_sorted(self, row: ResultRow, limits: tuple[int, ...]) -> None:
        """Move the listed columns to their places, each of which is the number of columns below it."""
        for fits in branch(row.length <= limits[0]) if limits[1:] else [True]:
            if not fits:
                self._take_sorted(row, limits[1:])
                continue
            vectors = [self._listed_from(start, row.length) for start in range(0, limits[0], _LANES)]
            for n in between(0, row.length):
                column, wanted = let(self.listed[n]), splat(self.listed.load(n), _LANES)
                below = [T.call_extern("int64", "count_true", vector < wanted) for vector in vectors]
                place = let(sum(below, row.start))
                self.args.c_indices[place] = column
                self._take(column, place)

    def _listed_from(self, start: int, length: Expr) -> Expr:
        """Load a vector of the listed columns. Lanes past their end are above any column."""
        is_listed = T.Ramp(T.int32(start), T.int32(1), _LANES) < splat(T.cast(length, "int32"), _LANES)
        return let(T.Select(is_listed, self.listed.load(start, _LANES), constant(MAX_SIZE, "int32", _LANES)))

    def _fill_long(self, row: ResultRow) -> None:
        args, k = self.args, self.k
        lowest, highest = k.variable(MAX_SIZE), k.variable(0)
        for entry, b_row in self._b_rows(row.number):
            start, stop = let(args.b_indptr[b_row]), let(args.b_indptr[b_row + 1])
            with when(start < stop):
                lowest.set(k.minimum(lowest.value, args.b_indices[start]))
                highest.set(k.maximum(highest.value, args.b_indices[stop - 1]))
                self._add_and_mark(load(args.a_values, entry), b_row)
        self._list_marked(let(_word_of(lowest.value)), let(_word_of(highest.value)))
        for n in between(0, row.length):
            args.c_indices[row.start + n] = column = let(self.listed[n])
            self._take(column, row.start + n)

    def _add_and_mark(self, factor: Any, b_row: Expr) -> None:
        if self.is_compressed:
            self._add_row(factor, b_row)
            for word, bits in self._words(b_row):
                self._mark(word, bits)
            return
        for place, column in self.slots(b_row):
            self._add(column, factor, place)
            self._mark(let(_word_of(column)), bit_of(column))

    def _mark(self, word: Expr, bits: Expr) -> None:
        self.bits.store(self.bits.load(word) | bits, word)
        self.touched[word] = 0xFF

    def _list_marked(self, first_word: Expr, last_word: Expr) -> None:
        """List the bitmap's columns in order, and clear it."""
        length = self.k.variable(0)
        for scan in between(_word_of(first_word), _word_of(last_word) + 1):
            words = Register(
                "uint64", 1, T.call_extern("uint64", "take_flags", self.touched.address(scan * 64))
            )
            with as_long_as(words.value > T.uint64(0)):
                word = let(scan * 64 + _take_lowest(words))
                bits = Register("uint64", 1, self.bits.load(word))
                self.bits.store(T.uint64(0), word)
                end = let(length.value + i64(T.popcount(bits.value)))
                with as_long_as(length.value < end):
                    for n in range(_BITS_AT_ONCE):
                        self.listed[length.value + n] = word * WORD + _take_lowest(bits)
                    length.set(length.value + _BITS_AT_ONCE)
                length.set(end)

    def _words(self, b_row: Expr) -> Iterator[tuple[Expr, Expr]]:
        for place in places(self.args.word_spans, 2 * b_row):
            yield let(self.args.word_numbers[place]), let(self.args.word_bits.load(place))

    def _add_row(self, factor: Any, b_row: Expr) -> None:
        """Add a row of B, by blocks unless the factor would make NaN of their padding."""
        args, width = self.args, self.args.block_width
        for by_blocks in (
            branch(T.abs(factor) < constant(math.inf, self.sums.dtype)) if width > 1 else [False]
        ):
            if not by_blocks:
                super()._add_row(factor, b_row)
                continue
            for block in places(args.block_spans, 2 * b_row):
                sums = self.sums + let(args.block_numbers[block] * width)
                products = splat(factor, width) * args.block_values.load(block * width, width)
                sums.store(sums.load(0, width) + products, 0, width)


class Hash(Accumulator):
    """An open-addressed table in `keys`, which each row sizes for itself and which is at most half full."""

    def count(self, row: Expr) -> Expr:
        products = self.k.variable(0)
        for _, b_row in self._b_rows(row):
            products.set(products.value + self.args.b_indptr[b_row + 1] - self.args.b_indptr[b_row])
        return self._list_columns(row, let(self.k.minimum(products.value, self.args.room // 4)))

    def fill(self, row: ResultRow) -> None:
        self._list_columns(row.number, row.length)
        self._fill_from(self._sorted(row.length), row)

    def open(self, row: ResultRow) -> None:
        self._new_table(row.length)
        for place, slot in self.result_slots(row):
            self.keys[slot] = self.args.c_indices[place]

    def slot(self, column: Expr) -> Expr:
        """Return the slot that holds the column, or else the empty one where it belongs."""
        slot = self.k.variable((column * i64(_GOLDEN_RATIO) & i64(0xFFFFFFFF)) * self._size >> 32)
        with as_long_as(T.And(T.NE(self.keys[slot.value], column), self.keys[slot.value] > _EMPTY)):
            slot.set(T.Select(slot.value + 1 < self._size, slot.value + 1, i64(0)))
        return let(slot.value)

    def _new_table(self, most: Expr) -> None:
        self._size = let(self.k.minimum(4 * most, MAX_SIZE))
        for slot in loop(self._size):
            self.keys[slot] = _EMPTY

    def _list_columns(self, row: Expr, most: Expr) -> Expr:
        self._new_table(most)
        length = self.k.variable(0)
        for column in self._columns(row):
            slot = self.slot(column)
            self.listed[length.value] = column
            length.set(length.value + i64(self.keys[slot] <= _EMPTY))
            self.keys[slot] = column
        return length.value

    def _sorted(self, length: Expr) -> Array:
        """Sort the listed columns, by merging runs from one half of `listed` to the other and back."""
        k, half = self.k, self.args.room // 2
        source, run = k.variable(0), k.variable(1)
        with as_long_as(run.value < length):
            for pair in between(0, (length - 1) // (2 * run.value) + 1):
                start, middle, stop = (let(k.minimum((2 * pair + n) * run.value, length)) for n in range(3))
                runs, target = self.listed + source.value, self.listed + (half - source.value + start)
                _union(k, runs + start, middle - start, runs + middle, stop - middle, target)
            source.set(half - source.value)
            run.set(2 * run.value)
        return self.listed + let(source.value)


class Merge(Accumulator):
    """B's sorted rows are merged one by one, and a column's slot is its place in the row."""

    def count(self, row: Expr) -> Expr:
        return self._merged(row)[1]

    def fill(self, row: ResultRow) -> None:
        self._fill_from(self._merged(row.number)[0], row)

    def open(self, row: ResultRow) -> None:
        self._row_columns = self.args.c_indices + row.start

    def rewind(self) -> None:
        self._cursor = self.k.variable(0)

    def slot(self, column: Expr) -> Expr:
        with as_long_as(self._row_columns[self._cursor.value] < column):
            self._cursor.set(self._cursor.value + 1)
        return let(self._cursor.value)

    def _merged(self, row: Expr) -> tuple[Array, Expr]:
        """Return the row's columns and their number. They move between the halves of `listed`."""
        args, k, half = self.args, self.k, self.args.room // 2
        source, length = k.variable(0), k.variable(0)
        for _, b_row in self._b_rows(row):
            start, stop = let(args.b_indptr[b_row]), let(args.b_indptr[b_row + 1])
            merged, target = self.listed + source.value, self.listed + (half - source.value)
            length.set(_union(k, merged, length.value, args.b_indices + start, stop - start, target))
            source.set(half - source.value)
        return self.listed + let(source.value), length.value


def _union(k: PassBuilder, left: Array, lefts: Expr, right: Array, rights: Expr, target: Array) -> Expr:
    """Merge two sorted lists of these lengths into one without repeats, and return its length."""
    i, j, length, last = k.variable(0), k.variable(0), k.variable(0), k.variable(_EMPTY)

    def append(column: Expr) -> None:
        target[length.value] = column
        length.set(length.value + i64(column > last.value))
        last.set(column)

    with as_long_as(T.And(i.value < lefts, j.value < rights)):
        a, b = let(left[i.value]), let(right[j.value])
        append(let(k.minimum(a, b)))
        i.set(i.value + i64(a <= b))
        j.set(j.value + i64(b <= a))
    for rest, start, stop in ((left, i.value, lefts), (right, j.value, rights)):
        for n in between(start, stop):
            append(let(rest[n]))
    return length.value


def _word_of(column: Expr) -> Expr:
    return column >> (WORD.bit_length() - 1)


def _take_lowest(bits: Register) -> Expr:
    """Clear the lowest set bit, and return its number."""
    lowest = let(T.call_extern("int64", "lowest_bit", bits.value))
    bits.set(bits.value & (bits.value - T.uint64(1)))
    return lowest
