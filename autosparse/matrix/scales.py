"""Values that are a scale for each row, times a scale for each column, as in a normalised graph."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from autosparse.matrix.pattern import Pattern

SCALED = "scaled"  # the name of the trait, and of the coding

_SAMPLED = 4096  # entries, on which a guess is tried first
_BATCH = 1 << 18


class Scales(NamedTuple):
    """None stands for all ones."""

    rows: np.ndarray | None
    columns: np.ndarray | None


def find_scales(pattern: Pattern, values: np.ndarray) -> Scales | None:
    """Return scales whose rounded products are exactly these float32 or float64 values, if a guess finds any.

    >>> find_scales(Pattern.from_coo([0, 0, 1], [0, 1, 1], (2, 2)), np.array([0.3, 0.7, 0.7]))
    Scales(rows=None, columns=array([0.3, 0.7]))
    """
    if not pattern.nnz:
        return None
    places = np.arange(0, pattern.nnz, 1 + pattern.nnz // _SAMPLED, dtype=np.int32)
    # A few thousand entries in a row repeat rows and columns, and those far apart show the others.
    places = np.union1d(places, np.arange(min(pattern.nnz, _SAMPLED), dtype=np.int32))
    sample = _Entries(
        pattern.indptr.searchsorted(places, side="right") - 1,
        pattern.indices[places],
        values[places if pattern.order is None else pattern.order[places]],
    )
    with np.errstate(all="ignore"):
        for scales in _guesses(pattern, values, sample):
            if all(entries.have(scales) for entries in _batches(pattern, values)):
                return scales
    return None


class _Entries(NamedTuple):
    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray

    def have(self, scales: Scales) -> bool:
        by_row = 1 if scales.rows is None else scales.rows[self.rows]
        by_column = 1 if scales.columns is None else scales.columns[self.columns]
        return bool(np.all(by_row * by_column == self.values))

    def follow(self, keys: np.ndarray) -> bool:
        """Return whether entries with the same key have the same value."""
        _, first, key_of_entry = np.unique(keys, return_index=True, return_inverse=True)
        return np.array_equal(self.values[first][key_of_entry], self.values)


def _batches(pattern: Pattern, values: np.ndarray) -> Iterator[_Entries]:
    for start in range(0, pattern.nnz, _BATCH):
        stop = min(start + _BATCH, pattern.nnz)
        first, last = pattern.indptr.searchsorted(np.array([start, stop - 1], np.int32), side="right") - 1
        lengths = np.diff(pattern.indptr[first : last + 2].clip(start, stop))
        own = values[start:stop] if pattern.order is None else values[pattern.order[start:stop]]
        yield _Entries(np.repeat(np.arange(first, last + 1), lengths), pattern.indices[start:stop], own)


def _guesses(pattern: Pattern, values: np.ndarray, sample: _Entries) -> Iterator[Scales]:
    """Yield the scales that the sample allows: by row, by column, and by the degrees' roots on both."""
    for axis in (0, 1):
        if sample.follow(sample[axis]):
            scales = np.ones(pattern.shape[axis], values.dtype)
            for entries in _batches(pattern, values):
                scales[entries[axis]] = entries.values
            yield Scales(None, scales) if axis else Scales(scales, None)
    if pattern.shape[0] != pattern.shape[1]:
        return
    degrees = [(pattern.indptr[n + 1] - pattern.indptr[n]).clip(1) for n in (sample.rows, sample.columns)]
    if not np.allclose(sample.values * np.sqrt(degrees[0] * degrees[1].astype(float)), 1):
        return
    lengths = pattern.row_lengths.clip(1)
    for own in (lengths.astype(values.dtype), lengths.astype(np.float64)):  # each way rounds differently
        for roots in (own**-0.5, 1 / np.sqrt(own), np.sqrt(1 / own)):
            if sample.have(guess := Scales(*[roots.astype(values.dtype)] * 2)):
                yield guess
