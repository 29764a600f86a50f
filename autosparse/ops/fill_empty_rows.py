"""Adding an entry in column 0 of each empty row. As in TensorFlow, entries come by row, then as given."""

import math
from typing import Any

import numpy as np

from autosparse.dtypes import is_integer, is_number
from autosparse.errors import InputError, InputTypeError
from autosparse.matrix.pattern import Pattern, checked_count
from autosparse.ops.registry import operator
from autosparse.ops.structural import Launcher, PassBuilder, Structural, row_bounds


@operator()
def fill_empty_rows(default: Any = 0) -> Structural:
    return FillEmptyRows(default)


class FillEmptyRows(Structural):
    """The passes of `fill_empty_rows`, which also report the rows that were empty."""

    name = "fill_empty_rows"
    moves_values = True

    def __init__(self, default: Any) -> None:
        self.default = default

    def run(self, launch: Launcher, pattern: Pattern, values: np.ndarray | None) -> tuple[Any, ...]:
        (rows, cols), order = pattern.shape, pattern.order
        if rows and not cols:
            raise InputError(f"A must have a column for the new entries, got shape {pattern.shape}")
        values = np.ones(pattern.nnz, np.float32) if values is None else values
        default = self._default_like(values)
        empty, indptr = np.empty(rows, bool), np.empty(rows + 1, np.int32)
        count = checked_count(
            launch(write_row_pointers, 1, rows, pattern.indptr, empty.view(np.uint8), indptr)
        )
        indices, new_values = np.empty(count, np.int32), np.empty((count, *values.shape[1:]), values.dtype)
        new_order = None if order is None else np.empty(count, np.int32)
        if order is not None:
            work = np.empty(2 * pattern.nnz, np.int32), indptr.copy()
            launch(_rank, 1, rows, pattern.indptr, order, indptr, *work, new_order)
        word = f"u{math.gcd(values.itemsize, 8)}"
        old, new, default = (array.ravel().view(word) for array in (values, new_values, default))
        old_pattern, new_pattern = (pattern.indptr, pattern.indices, order), (indptr, indices, new_order)
        words = None if len(default) == 1 else len(default)
        bounds = row_bounds(pattern, launch.tasks)
        launch(_move, launch.tasks, bounds, words, default, *old_pattern, old, *new_pattern, new)
        return Pattern(pattern.shape, indptr, indices, new_order), new_values, empty

    def reference(self, pattern: Pattern, values: np.ndarray) -> tuple[Any, ...]:
        empty = pattern.row_lengths == 0
        added = np.flatnonzero(empty)
        row, col = (np.concatenate(pair) for pair in zip(pattern.coords(), (added, 0 * added), strict=True))
        values = np.concatenate([values, np.repeat(self._default_like(values)[None], len(added), 0)])
        by_row = np.argsort(row, kind="stable")
        return Pattern.from_coo(row[by_row], col[by_row], pattern.shape), values[by_row], empty

    def _default_like(self, values: np.ndarray) -> np.ndarray:
        """Return the default as one entry's value, with the dtype and feature shape of `values`."""
        given, default = np.asarray(self.default), np.empty(values.shape[1:], values.dtype)
        if not is_number(given.dtype) or (given.dtype.kind == "c" and values.dtype.kind != "c"):
            raise InputTypeError(f"default must be a {values.dtype} number, got {self.default!r}")
        try:
            with np.errstate(invalid="ignore"):
                default[...] = given
        except ValueError:
            raise InputError(f"default must broadcast to shape {default.shape}, got {given.shape}") from None
        if is_integer(values.dtype) and (default != given).any():
            raise InputTypeError(f"default must be a {values.dtype} number, got {self.default!r}")
        return default


def write_row_pointers(k: PassBuilder, rows: Any, indptr: Any, empty: Any, new_indptr: Any) -> Any:
    """Mark the empty rows and write the new row pointers. Return the new number of entries."""
    added = k.variable(0)
    new_indptr[0] = 0
    for row in k.range(0, rows):
        empty[row] = indptr[row + 1] == indptr[row]
        added.set(added.value + empty[row])
        new_indptr[row + 1] = indptr[row + 1] + added.value
    return indptr[rows] + added.value


def _rank(
    k: PassBuilder,
    rows: Any,
    indptr: Any,
    order: Any,
    new_indptr: Any,
    locations: Any,
    next_numbers: Any,
    new_order: Any,
) -> None:
    """Number each row's entries in the order in which the caller gave them."""
    for row in k.range(0, rows):
        new_order[new_indptr[row]] = new_indptr[row]
        for place in k.range(indptr[row], indptr[row + 1]):
            locations[2 * order[place]], locations[2 * order[place] + 1] = (
                row,
                place - indptr[row] + new_indptr[row],
            )
    for entry in k.range(0, indptr[rows]):
        new_order[locations[2 * entry + 1]] = next_numbers[locations[2 * entry]]
        next_numbers[locations[2 * entry]] += 1


def _move(k: PassBuilder, bounds: Any, words: Any, default: Any, *arrays: Any) -> None:
    """Copy the entries, and insert the default. A value is `words` words long, or one if that is None."""
    indptr, indices, order, values, new_indptr, new_indices, new_order, new_values = arrays
    if words is None:
        words = 1
    last = k.let(bounds[k.task + 1])
    moved = k.variable(indptr[bounds[k.task]])

    def move_up_to(row: Any) -> None:
        """Move the entries before this row. Those between two empty rows all move equally far."""
        shift = k.let(new_indptr[row] - indptr[row])
        for place in k.range(moved.value, indptr[row]):
            new_indices[place + shift] = indices[place]
            old, new = (place, place + shift) if order is None else (order[place], new_order[place + shift])
            for word in k.range(0, words):
                new_values[new * words + word] = values[old * words + word]
        moved.set(indptr[row])

    for row in k.range(bounds[k.task], last):
        with k.when(indptr[row + 1] == indptr[row]):
            move_up_to(row)
            new_indices[new_indptr[row]] = 0
            for word in k.range(0, words):
                new_values[new_indptr[row] * words + word] = default[word]
    move_up_to(last)
