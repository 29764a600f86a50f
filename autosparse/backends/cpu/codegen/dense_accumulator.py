"""The dense accumulator of a sparse times sparse product."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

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
from autosparse.backends.cpu.codegen.routines import (
    Number,
    between,
    load,
    places,
    unfused,
)
from autosparse.backends.cpu.codegen.row_accumulators import Accumulator, ResultRow
from autosparse.backends.cpu.routines.spgemm_scratch import WORD
from autosparse.matrix.pattern import MAX_SIZE

_BITS_AT_ONCE = 4  # which are listed without asking whether a word has so many
_LONG_ROW = 32  # entries
_LANES = 16  # of the columns in a vector of 512 bits
_SET = 0xFF


def bit_of(column: Expr) -> Expr:
    return T.uint64(1) << T.cast(column & (WORD - 1), "uint64")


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
            if self._is_compressed:
                self._mark_words(b_row)
            else:
                list(self._marked_columns(b_row))
        length = self.k.variable(0)
        for _, bits in self._take_marks():
            length.set(length.value + i64(T.popcount(bits.value)))
        return length.value

    def fill(self, row: ResultRow) -> Expr:
        for entry, b_row in self._marked_rows(row.number):
            factor = load(self.args.a_values, entry)
            if self._is_compressed:
                self._add_row(factor, b_row)
                self._mark_words(b_row)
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
        for start in range(0, WORD, _LANES):
            with when(start == 0 or length.value + _LANES < end):
                listed = T.cast(
                    pick(set_bits, WORD, range(start, start + _LANES)), vector_type("int32", _LANES)
                )
                columns.store(listed + splat(T.cast(first, "int32"), _LANES), length.value + start, _LANES)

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
        """Loop as `slots` does, and mark the columns. A long, dense row of B touches its words at once."""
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

    def _mark_words(self, b_row: Expr) -> None:
        args = self.args
        for place in places(args.word_spans, 2 * b_row):
            word = let(args.word_numbers[place])
            args.marks.store(args.marks.load(word) | args.word_bits.load(place), word)
            args.touched[word] = _SET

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

    def _add_row(self, factor: Number, b_row: Expr) -> None:
        """Add a row of B, by blocks unless the factor would make NaN of their padding."""
        args, width = self.args, self.args.block_width
        if width == 1:
            super()._add_row(factor, b_row)
            return
        for by_blocks in branch(T.abs(factor) < constant(math.inf, args.sums.dtype)):
            if not by_blocks:
                super()._add_row(factor, b_row)
                continue
            for block in places(args.block_spans, 2 * b_row):
                sums = args.sums + let(args.block_numbers[block] * width)
                products = unfused(splat(factor, width) * args.block_values.load(block * width, width))
                sums.store(sums.load(0, width) + products, 0, width)


def _take_flags(flags: Array) -> Register:
    """Return a bit for each of the next 64 bytes that is set, and clear those."""
    return Register("uint64", 1, T.call_extern("uint64", "take_flags", flags.address()))


def _take_lowest(bits: Register) -> Expr:
    """Clear the lowest set bit, and return its number."""
    lowest = let(T.call_extern("int64", "lowest_bit", bits.value))
    bits.set(bits.value & (bits.value - T.uint64(1)))
    return lowest
