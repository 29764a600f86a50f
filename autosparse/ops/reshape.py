"""Giving the same row-major positions a new shape. Sorted entries stay sorted, so nothing moves."""

import math
from operator import index
from typing import Any

import numpy as np

from autosparse.errors import InputError
from autosparse.matrix.pattern import MAX_SIZE, Pattern
from autosparse.ops.registry import operator
from autosparse.ops.structural import Launcher, PassBuilder, Structural, row_bounds


@operator()
def reshape(shape: Any = None) -> Structural:
    return Reshape(shape)


class Reshape(Structural):
    name = "reshape"

    def __init__(self, shape: Any) -> None:
        self._shape = shape

    def shape_for(self, old: tuple[int, ...]) -> tuple[int, ...]:
        """Check the requested shape against the old one, and return it with any -1 filled in."""
        try:
            sides = [index(side) for side in np.atleast_1d(np.asarray(self._shape, object))]
        except TypeError:
            raise InputError(f"shape must be integers, got {self._shape!r}") from None
        size, known = math.prod(old), math.prod(side for side in sides if side != -1)
        if sides.count(-1) == 1 and known:
            sides[sides.index(-1)] = size // known
        if not sides or min(sides) < 0 or math.prod(sides) != size:
            raise InputError(
                f"shape must hold the {size:,} elements of {old}, with at most one -1; got {self._shape!r}"
            )
        return tuple(sides)

    def sample(self, pattern: Pattern) -> Structural:
        """Return the reshape that tuning times, which joins the fewest rows that divide their number."""
        rows = pattern.shape[0]
        factors = (n for n in range(2, math.isqrt(rows) + 1) if rows % n == 0)
        joined = next(factors, rows) if pattern.shape[1] else 1
        return Reshape((rows // max(joined, 1), pattern.shape[1] * joined))

    def run(self, launch: Launcher, pattern: Pattern, values: np.ndarray | None) -> tuple[Any, ...]:
        shape = self.shape_for(pattern.tensor_shape)
        if len(shape) != 2 or max(shape) > MAX_SIZE:
            return pattern.viewed_as(shape), values
        indptr, indices = np.empty(shape[0] + 1, np.int32), np.empty(pattern.nnz, np.int32)
        bounds, old = row_bounds(pattern, launch.tasks), (pattern.shape[1], pattern.indptr, pattern.indices)
        launch(renumber, launch.tasks, bounds, *old, shape[0], max(shape[1], 1), indptr, indices)
        indptr[-1] = pattern.nnz
        if not pattern.nnz:
            indptr[:] = 0
        return Pattern((shape[0], shape[1]), indptr, indices, pattern.order), values

    def reference(self, pattern: Pattern, values: np.ndarray) -> tuple[Any, ...]:
        shape = self.shape_for(pattern.tensor_shape)
        positions = np.ravel_multi_index(pattern.coords(), pattern.tensor_shape)
        return Pattern.from_coords(np.unravel_index(positions, shape), shape), values


def renumber(
    k: PassBuilder,
    bounds: Any,
    cols: Any,
    indptr: Any,
    indices: Any,
    new_rows: Any,
    new_cols: Any,
    new_indptr: Any,
    new_indices: Any,
) -> None:
    """Write the new columns, and the pointer of each new row that starts inside the task's old rows."""
    first, last = k.let(bounds[k.task]), k.let(bounds[k.task + 1])
    opened = k.variable((first * cols + new_cols - 1) // new_cols)  # the new rows that have a pointer
    for row in k.range(first, last):
        for place in k.range(indptr[row], indptr[row + 1]):
            position = k.let(row * cols + indices[place])
            with k.when(position >= opened.value * new_cols):  # spares most entries a division
                reached = k.let(position // new_cols + 1)
                for new_row in k.range(opened.value, reached):
                    new_indptr[new_row] = place
                opened.set(reached)
            new_indices[place] = position - (opened.value - 1) * new_cols
    end = k.let((last * cols + new_cols - 1) // new_cols)
    for new_row in k.range(opened.value, k.minimum(end, new_rows)):
        new_indptr[new_row] = indptr[last]
