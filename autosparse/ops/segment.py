"""Sums of chosen rows of `data`, as in TensorFlow. As a matrix, each segment is a row of its indices."""

from typing import Any

import numpy as np

from autosparse.errors import InputError
from autosparse.ops.formulas import Reduction
from autosparse.ops.gspmm import mean
from autosparse.ops.registry import operator
from autosparse.ops.structural import Builder, Launcher, Variable
from autosparse.ops.terms import Term, at_column
from autosparse.pattern import Pattern, checked_shape


@operator(at_column("data"))
def segment_sum(data: Term) -> Reduction:
    return Reduction(data)


@operator(at_column("data"))
def segment_mean(data: Term) -> Reduction:
    return Reduction(data, finish=mean)


@operator(at_column("data"))
def segment_sqrt_n(data: Term) -> Reduction:
    return Reduction(data, finish=lambda total, count: mean(total, np.sqrt(count)))


def segments_as_rows(launch: Launcher, indices: np.ndarray, ids: np.ndarray, shape: Any) -> Pattern:
    """Each row's columns stay in the caller's order, so this pattern suits only plain CSR."""
    rows, cols = shape = checked_shape(shape)
    indptr, columns = np.empty(rows + 1, np.int32), np.empty(len(ids), np.int32)
    if launch(_compress, launch.tasks, launch.tasks, len(ids), rows, cols, ids, indices, indptr, columns):
        raise InputError(_fault(indices, ids, rows, cols))
    return Pattern(shape, indptr, columns, None)


def _compress(
    k: Builder,
    tasks: Any,
    count: Any,
    rows: Any,
    cols: Any,
    ids: Any,
    indices: Any,
    indptr: Any,
    columns: Any,
) -> Any:
    """Negative if an index or id is out of place. Whatever they are, it stays inside its arrays."""
    first, last = k.let(count * k.task // tasks), k.let(count * (k.task + 1) // tasks)
    signs = k.variable(0)
    for entry in k.range(first, last):
        index, segment = k.let(indices[entry]), k.let(ids[entry])
        signs.set(signs.value | index | cols - 1 - index | segment | rows - 1 - segment)
        columns[entry] = index
    for entry in k.range(k.maximum(first, 1), last):
        signs.set(signs.value | ids[entry] - ids[entry - 1])
    low, high = (_rows_begun(k, ids, rows, entry) for entry in (first, last))
    with k.when(last == count):
        high.set(rows + 1)
    _point(k, ids, first, last, k.let(low.value), k.let(high.value), indptr)
    return signs.value >> 63


def _rows_begun(k: Builder, ids: Any, rows: Any, entry: Any) -> Variable:
    begun = k.variable(0)
    with k.when(entry > 0):
        begun.set(k.maximum(k.minimum(ids[entry - 1], rows), -1) + 1)
    return begun


def _point(k: Builder, ids: Any, first: Any, last: Any, low: Any, high: Any, indptr: Any) -> None:
    """Point rows `low` to `high` at their first entries. Backwards, no branch is hard to guess."""
    for row in k.range(low, high):
        indptr[row] = last
    for back in k.range(0, last - first):
        segment = k.let(ids[last - 1 - back])
        with k.when((segment - low | high - 1 - segment) >= 0):
            indptr[segment] = last - 1 - back
    start = k.variable(last)
    for back in k.range(0, high - low):
        start.set(k.minimum(start.value, indptr[high - 1 - back]))
        indptr[high - 1 - back] = start.value


def _fault(indices: np.ndarray, ids: np.ndarray, rows: int, cols: int) -> str:
    if (falls := np.flatnonzero(ids[1:] < ids[:-1])).size:
        return f"segment_ids must be sorted, but {ids[falls[0] + 1]} follows {ids[falls[0]]}"
    if ids[0] < 0 or ids[-1] >= rows:
        return f"segment_ids must be at least 0 and below num_segments, {rows}; got {ids[0]} to {ids[-1]}"
    return f"indices must be at least 0 and below len(data), {cols}; got {indices.min()} to {indices.max()}"
