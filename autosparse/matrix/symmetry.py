"""Whether a matrix equals its transpose."""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp

from autosparse.matrix.pattern import Pattern

_SAMPLED = 64  # entries


def mirror_entries(pattern: Pattern) -> np.ndarray | None:
    """Return the number of each entry's mirror image, or None if the pattern is not symmetric.

    Entries are numbered in the caller's order. Duplicates are paired in their sorted order.

    >>> mirror_entries(Pattern.from_coo([1, 0, 0], [0, 0, 1], (2, 2))).tolist()
    [2, 1, 0]
    """
    if pattern.shape[0] != pattern.shape[1]:
        return None
    numbers = np.arange(pattern.nnz, dtype=np.int32) if pattern.order is None else pattern.order
    transpose = sp.csr_array((numbers, pattern.indices, pattern.indptr), shape=pattern.shape).tocsc()
    if np.array_equal(transpose.indptr, pattern.indptr) and np.array_equal(
        transpose.indices, pattern.indices
    ):
        return pattern.to_given_order(transpose.data)
    return None


def looks_symmetric(pattern: Pattern, values: np.ndarray) -> bool:
    """Return whether a fixed sample of the entries have equal mirror images. That only guides a search."""
    if pattern.shape[0] != pattern.shape[1] or not pattern.nnz:
        return False

    def values_at(row: int, column: int) -> np.ndarray:
        start, stop = pattern.indptr[row : row + 2]
        first, last = start + pattern.indices[start:stop].searchsorted([column, column + 1])
        return values[first:last] if pattern.order is None else values[pattern.order[first:last]]

    places = np.random.default_rng(0).integers(pattern.nnz, size=_SAMPLED, dtype=np.int32)
    rows = pattern.indptr.searchsorted(places, side="right") - 1
    pairs = zip(rows.tolist(), pattern.indices[places].tolist(), strict=True)
    return all(np.array_equal(values_at(row, column), values_at(column, row)) for row, column in pairs)
