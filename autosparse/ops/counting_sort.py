"""Sorting entries into CSR order, by a counting sort on columns and then a stable one on rows."""

from typing import Any

import numpy as np

from autosparse.matrix.pattern import Sorted
from autosparse.ops.structural import Launcher, PassBuilder


def counting_sort(launch: Launcher, shape: Any, row: np.ndarray, col: np.ndarray) -> Sorted:
    rows, cols = shape
    count = len(row)
    indptr, indices, order = (np.empty(size, np.int32) for size in (rows + 1, count, count))
    work = np.empty(cols + 1 + count, np.int32)
    moved = launch(_sort, 1, rows, cols, count, row, col, work, indptr, indices, order)
    return indptr, indices, order if moved else None


def _sort(
    k: PassBuilder, rows: Any, cols: Any, count: Any, row: Any, col: Any, work: Any, *result: Any
) -> Any:
    """Sort the entries, and return 0 if they were in order already."""
    indptr, indices, order = result
    by_column = work + (cols + 1)
    moved = k.variable(0)
    _find_ends(k, cols, count, col, work)
    _find_ends(k, rows, count, row, indptr)
    for back in k.range(0, count):
        entry = count - 1 - back
        by_column[_take_last(k, work, col[entry])] = entry
    for back in k.range(0, count):
        entry = k.let(by_column[count - 1 - back])
        place = _take_last(k, indptr, row[entry])
        indices[place], order[place] = col[entry], entry
        moved.set(moved.value | place ^ entry)
    return moved.value


def _find_ends(k: PassBuilder, groups: Any, count: Any, group_of: Any, ends: Any) -> None:
    """Count each group's entries, and store where each group ends."""
    for group in k.range(0, groups + 1):
        ends[group] = 0
    for entry in k.range(0, count):
        ends[group_of[entry]] += 1
    total = k.variable(0)
    for group in k.range(0, groups + 1):
        total.set(total.value + ends[group])
        ends[group] = total.value


def _take_last(k: PassBuilder, ends: Any, group: Any) -> Any:
    """Take a group's last free place. Once all are taken, the group's end has become its start."""
    group = k.let(group)
    place = k.let(ends[group] - 1)
    ends[group] = place
    return place
