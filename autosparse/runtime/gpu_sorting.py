"""Making a pattern from coordinates that are on a GPU, which checks and sorts them."""

from typing import Any

import numpy as np

from autosparse.matrix.pattern import MAX_SIZE, Pattern, checked_shape
from autosparse.runtime.gpu_arrays import as_array, on_gpu

_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)


def pattern_from_gpu(coords: Any, shape: Any) -> Pattern | None:
    """Return None unless these are a matrix's valid rows and columns on one GPU. The host then says why."""
    if len(coords) != 2 or not all(map(on_gpu, coords)):
        return None
    row: Any = as_array("row", coords[0])
    col: Any = as_array("column", coords[1])
    is_alike = (type(row), row.device, row.shape) == (type(col), col.device, col.shape)
    are_integers = row.dtype.kind == col.dtype.kind == "i"
    if not (is_alike and are_integers and row.ndim == 1 and 0 < row.shape[0] <= MAX_SIZE):
        return None
    rows, cols = shape = checked_shape(shape)
    wrap = type(row)
    with row.on_its_device():
        row, col = row.converted(_INT64).owner, col.converted(_INT64).owner
        if ((row < 0) | (row >= rows) | (col < 0) | (col >= cols)).any():
            return None
        keys = row * cols + col
        if (keys[1:] >= keys[:-1]).all():
            order = None
        else:
            order = wrap.stable_argsort(keys)
            row, col = row[order], col[order]
            order = wrap(order).converted(_INT32).to_numpy()
        row, col = (wrap(axis).converted(_INT32).to_numpy() for axis in (row, col))
    indptr = np.append(0, np.cumsum(np.bincount(row, minlength=rows))).astype(np.int32)
    return Pattern(shape, indptr, col, order)
