"""Pairing a symmetric pattern's entries by a generated pass, with a task for each chunk of rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from autosparse.matrix.pattern import Pattern
from autosparse.ops.structural import Launcher, PassBuilder


def find_mirrors(launch: Launcher, pattern: Pattern, bounds: list[int]) -> np.ndarray | None:
    """Do as `mirror_entries` within each chunk's own square. An entry outside it is paired with itself."""
    mirrors, next_places = np.empty(pattern.nnz, np.int32), np.empty(pattern.shape[0], np.int32)
    arrays = np.array(bounds), pattern.indptr, pattern.indices, pattern.order, next_places, mirrors
    return None if launch(_pair, len(bounds) - 1, *arrays) else mirrors


def _pair(k: PassBuilder, bounds: Any, indptr: Any, indices: Any, order: Any, *result: Any) -> Any:
    """As the rows go by, each row is asked for its entries in their order. Return 1 if one is missing."""
    next_places, mirrors = result
    first, stop, faults = k.let(bounds[k.task]), k.let(bounds[k.task + 1]), k.variable(0)
    for row in k.range(first, stop):
        place = k.variable(indptr[row])
        with k.as_long_as(_column_at(k, indices, place.value, indptr[row + 1], stop) < first):
            place.set(place.value + 1)
        next_places[row] = place.value
    for row in k.range(first, stop):
        for own in k.range(indptr[row], indptr[row + 1]):
            column, mirror = k.let(indices[own]), k.variable(own)
            with k.when(k.is_within(column - first, stop - first)):
                end = k.let(indptr[column + 1])
                faults.set(faults.value | _column_at(k, indices, next_places[column], end, stop) ^ row)
                mirror.set(k.maximum(k.minimum(next_places[column], end - 1), 0))
                next_places[column] = k.minimum(next_places[column] + 1, end)
            if order is None:
                mirrors[own] = mirror.value
            else:
                mirrors[order[own]] = order[mirror.value]
    return faults.value


def _column_at(k: PassBuilder, indices: Any, place: Any, end: Any, default: Any) -> Any:
    return k.select(place < end, indices[k.maximum(k.minimum(place, end - 1), 0)], default)
