"""The transpose, by a counting sort. The entries keep their order, so the values do not move."""

from typing import Any

import numpy as np

from autosparse.matrix.pattern import Pattern
from autosparse.ops.registry import operator
from autosparse.ops.structural import Launcher, PassBuilder, Structural, row_bounds


@operator()
def transpose() -> Structural:
    return Transpose()


class Transpose(Structural):
    name = "transpose"

    def run(self, launch: Launcher, pattern: Pattern, values: np.ndarray | None) -> tuple[Any, ...]:
        rows, cols = pattern.shape
        nnz = pattern.nnz
        tasks = min(launch.tasks, 1 + nnz // max(cols, 1))  # each task has a counter for every column
        bounds, counters = row_bounds(pattern, tasks), np.empty(tasks * cols, np.int32)
        indptr, indices, order = (np.empty(size, np.int32) for size in (cols + 1, nnz, nnz))
        source = (cols, bounds, pattern.indptr, pattern.indices, counters)
        launch(count_columns, tasks, *source)
        launch(counts_to_offsets, 1, tasks, cols, counters, indptr)
        launch(place_entries, tasks, *source, pattern.order, indices, order)
        return Pattern((cols, rows), indptr, indices, order), values

    def reference(self, pattern: Pattern, values: np.ndarray) -> tuple[Any, ...]:
        return Pattern.from_coords(pattern.coords()[::-1], pattern.shape[::-1]), values


def count_columns(k: PassBuilder, cols: Any, bounds: Any, indptr: Any, indices: Any, counters: Any) -> None:
    """Count the task's entries in each column."""
    own = counters + k.let(k.task * cols)
    for column in k.range(0, cols):
        own[column] = 0
    for place in k.range(indptr[bounds[k.task]], indptr[bounds[k.task + 1]]):
        own[indices[place]] += 1


def counts_to_offsets(k: PassBuilder, tasks: Any, cols: Any, counters: Any, indptr: Any) -> None:
    """Turn each count into the place where that task's entries of that column start."""
    total = k.variable(0)
    for column in k.range(0, cols):
        indptr[column] = total.value
        for task in k.range(0, tasks):
            count = k.let(counters[task * cols + column])
            counters[task * cols + column] = total.value
            total.set(total.value + count)
    indptr[cols] = total.value


def place_entries(
    k: PassBuilder,
    cols: Any,
    bounds: Any,
    indptr: Any,
    indices: Any,
    counters: Any,
    order: Any,
    new_indices: Any,
    new_order: Any,
) -> None:
    """Write each of the task's entries to its place in the transpose."""
    own = counters + k.let(k.task * cols)
    for row in k.range(bounds[k.task], bounds[k.task + 1]):
        for place in k.range(indptr[row], indptr[row + 1]):
            column = k.let(indices[place])
            target = k.let(own[column])
            own[column] = target + 1
            new_indices[target], new_order[target] = row, place if order is None else order[place]
