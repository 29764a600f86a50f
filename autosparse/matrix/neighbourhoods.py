"""How much a matrix's rows would share if they were reordered, estimated from a few neighbourhoods."""

import numpy as np

from autosparse.matrix.pattern import Pattern, concatenated_ranges

CAPACITY = 1024  # rows of an operand: between what an L1 and an L2 cache hold
_SEEDS = 4
_MOST_ENTRIES, _MOST_LEVELS = 1 << 15, 32  # from each seed


def neighbourhood_misses(pattern: Pattern) -> float | None:
    """Estimate the share of entries that would miss a cache of `CAPACITY`, if neighbours were taken together.

    Rows are taken in breadth-first order from a few seeds, until their columns fill the cache. Each column
    then misses once. Return None for a matrix that is not square, or whose columns all fit.
    """
    rows, columns = pattern.shape
    if rows != columns or columns <= CAPACITY or not pattern.nnz:
        return None
    entries = ((np.arange(_SEEDS) + 0.5) * pattern.nnz / _SEEDS).astype(np.int32)
    seeds = np.searchsorted(pattern.indptr, entries, side="right") - 1
    misses = np.concatenate([_misses_around(pattern, seed) for seed in seeds])
    return round(float(misses.mean()), 3)


def _misses_around(pattern: Pattern, seed: int) -> np.ndarray:
    """Return whether each entry, in breadth-first order from a row, is the first to read its column."""
    is_read, rows = np.zeros(pattern.shape[1], bool), np.array([seed])
    misses = np.empty(0, bool)
    for _ in range(_MOST_LEVELS):
        starts = pattern.indptr[rows]
        lengths = np.minimum(pattern.indptr[rows + 1] - starts, _MOST_ENTRIES)
        taken = np.searchsorted(np.cumsum(lengths), _MOST_ENTRIES - len(misses)) + 1
        columns = pattern.indices[concatenated_ranges(starts[:taken], lengths[:taken])]
        is_first = np.zeros(len(columns), bool)
        is_first[np.unique(columns, return_index=True)[1]] = True
        is_first &= ~is_read[columns]
        is_read[columns] = True
        misses, rows = np.append(misses, is_first), columns[is_first & (columns != seed)]
        if not len(rows) or len(misses) >= _MOST_ENTRIES or np.count_nonzero(misses) > CAPACITY:
            break
    return misses[np.cumsum(misses) <= CAPACITY]
