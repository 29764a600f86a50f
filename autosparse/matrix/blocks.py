"""The dense blocks that a pattern has of its own, wherever they start.

In a finite-element matrix the rows of one node have the same columns, and those columns come in runs.
"""

import numpy as np

from autosparse.matrix.integers import ceil_div
from autosparse.matrix.pattern import Pattern

MAX_SIDE = 16


def row_groups(pattern: Pattern) -> np.ndarray:
    """Return the sizes of the groups of consecutive rows that have the same columns.

    Rows are compared by their length, their first and last column and the sum of their columns. A false
    match only costs padding.
    """
    lengths = pattern.row_lengths
    opens = np.diff(lengths, prepend=-1) != 0
    filled = np.flatnonzero(lengths)
    if len(filled):
        starts, indices = pattern.indptr[filled], pattern.indices
        sums = np.add.reduceat(indices, starts, dtype=indices.dtype)  # which may wrap around
        for summary in (indices[starts], indices[starts + lengths[filled] - 1], sums):
            opens[filled[1:]] |= summary[1:] != summary[:-1]
    return np.diff(np.flatnonzero(opens), append=len(lengths))


def column_runs(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Given sorted entries, return the number in each run of consecutive columns of one row.

    >>> column_runs(np.array([0, 0, 0, 1, 1]), np.array([3, 4, 7, 8, 9])).tolist()
    [2, 1, 2]
    """
    opens = (np.diff(rows, prepend=-1) != 0) | (np.diff(columns, prepend=0) > 1)
    return np.diff(np.flatnonzero(opens), append=len(columns))


def fill_by_side(sizes: np.ndarray, entries: np.ndarray) -> list[float]:
    """Return the fill of cutting groups of these sizes into blocks of each side from 1 to `MAX_SIDE`.

    Each group counts by its number of `entries`.

    >>> fill_by_side(np.array([3, 6]), np.array([10, 10]))[:4]
    [1.0, 1.167, 1.0, 1.333]
    """
    if not entries.sum():
        return [float(side) for side in range(1, MAX_SIDE + 1)]
    by_size = np.bincount(sizes, entries)
    size = np.flatnonzero(by_size)
    sides = np.arange(1, MAX_SIDE + 1)[:, None]
    return np.average(ceil_div(size, sides) * sides / size, axis=1, weights=by_size[size]).round(3).tolist()
