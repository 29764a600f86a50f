"""The positions of a matrix's entries, which are checked once and never changed."""

from __future__ import annotations

import contextlib
import hashlib
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from autosparse.concurrency.lazy import cached_property
from autosparse.errors import InputError, InputTypeError
from autosparse.matrix.integers import ceil_div

MAX_SIZE = 2**31 - 1  # of rows, of columns and of entries: indices have 32 bits
MAX_CELLS = 2**54  # of a tensor that is not a matrix

_FOLD = 2**30  # such a tensor is stored as a matrix with this many columns

Sorted = tuple[np.ndarray, np.ndarray, np.ndarray | None]  # a pattern's indptr, indices and order
Sort = Callable[[Any, np.ndarray, np.ndarray], Sorted]  # from its shape, rows and columns


class MatrixSize(NamedTuple):
    """All that shape rules need to know of a matrix. Under a compiler the numbers may be symbolic."""

    rows: int
    cols: int
    nnz: int


class Pattern:
    """The entries' positions, sorted by row and then column, duplicates included.

    Place `p` of that sorted order holds the caller's entry `order[p]`. `order` is None when the
    two orders agree. A tensor of another rank has the row-major positions of the matrix that holds it.
    """

    def __init__(
        self, shape: tuple[int, int], indptr: np.ndarray, indices: np.ndarray, order: np.ndarray | None
    ) -> None:
        """Adopt arrays that are known to be right. Use `from_coo` or `from_csr` for any others."""
        self.shape, self.nnz = shape, len(indices)
        self.tensor_shape: tuple[int, ...] = shape
        self.indptr = indptr
        self.indices = indices
        self.order = order

    @classmethod
    def from_coords(cls, coords: Sequence[ArrayLike], shape: Any, sort: Sort | None = None) -> Pattern:
        """Check and return the pattern of a tensor of any rank, from an array of indices for each axis."""
        if len(coords) == 2:
            return cls.from_coo(coords[0], coords[1], shape, sort)
        shape = _sides(shape, len(coords))
        if min(shape) < 0 or (cells := math.prod(shape)) > MAX_CELLS:
            raise InputError(f"shape {shape} is outside the limit of 0 to {MAX_CELLS:,} elements")
        axes = [
            indices_within(f"axis-{n} place", *axis) for n, axis in enumerate(zip(coords, shape, strict=True))
        ]
        if len(lengths := {len(axis) for axis in axes}) > 1:
            raise InputError(f"coords must be equally long, got lengths {sorted(lengths)}")
        positions = np.ravel_multi_index([axis.astype(np.int64) for axis in axes], np.maximum(shape, 1))
        return cls.from_coo(*np.divmod(positions, _FOLD), (ceil_div(cells, _FOLD), _FOLD)).viewed_as(shape)

    @classmethod
    def from_coo(cls, row: ArrayLike, col: ArrayLike, shape: Any, sort: Sort | None = None) -> Pattern:
        """Check and return a pattern.

        With a `sort` function, sorting is put off until the arrays are used.
        """
        rows, cols = shape = checked_shape(shape)
        row, col = _checked_indices("row", row, rows), _checked_indices("column", col, cols)
        if len(row) != len(col):
            raise InputError(f"there are {len(row)} row indices but {len(col)} column indices")
        if sort:
            return _Unsorted(shape, row, col, sort)
        return cls(shape, *sort_with_scipy(shape, row, col))

    @classmethod
    def from_csr(cls, indptr: ArrayLike, indices: ArrayLike, shape: Any) -> Pattern:
        rows, cols = shape = checked_shape(shape)
        indices = _checked_indices("column", indices, cols)
        return cls(shape, *_sort_rows(shape, checked_indptr(indptr, rows, len(indices)), indices, None))

    @classmethod
    def of_size(cls, size: MatrixSize) -> Pattern:
        """Return a placeholder, for planning a kernel without the positions. Its arrays mean nothing."""
        zeros = (np.broadcast_to(np.int32(0), length) for length in (size.rows + 1, size.nnz))
        pattern = cls((size.rows, size.cols), *zeros, order=None)  # type: ignore[misc]
        pattern.longest_row = 0
        return pattern

    def viewed_as(self, tensor_shape: tuple[int, ...]) -> Pattern:
        """Return a pattern that shares these arrays, for a tensor of another shape."""
        view = Pattern(self.shape, self.indptr, self.indices, self.order)
        view.tensor_shape = tensor_shape
        return view

    def require_matrix(self, what: str) -> None:
        if self.tensor_shape != self.shape:
            raise InputError(
                f"A must have two axes of at most {MAX_SIZE:,} for {what}, got shape {self.tensor_shape}"
            )

    @property
    def size(self) -> MatrixSize:
        return MatrixSize(*self.shape, self.nnz)

    @property
    def row_lengths(self) -> np.ndarray:
        return np.diff(self.indptr)

    @property
    def row_mean(self) -> float:
        return self.nnz / max(self.shape[0], 1)

    @cached_property
    def longest_row(self) -> int:
        return int(self.row_lengths.max(initial=0))

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the shape and the positions, the same for any entry order."""
        digest = hashlib.sha256(np.array(self.shape, "<i8").data)
        for array in (self.indptr, self.indices):
            digest.update(array.astype("<i4", copy=False).data)
        return digest.hexdigest()[:32]

    def coords(self) -> tuple[np.ndarray, ...]:
        """Return new arrays of each entry's index along each axis, in the caller's order."""
        row = np.repeat(np.arange(self.shape[0], dtype=np.int32), self.row_lengths)
        row, col = self.to_given_order(row), self.to_given_order(self.indices.copy())
        if self.tensor_shape == self.shape:
            return row, col
        return np.unravel_index(
            row * np.int64(self.shape[1]) + col, np.maximum(self.tensor_shape, 1).tolist()
        )

    def to_sorted_order(self, per_entry: np.ndarray) -> np.ndarray:
        return per_entry if self.order is None else per_entry.take(self.order, axis=0)

    def to_given_order(self, per_place: np.ndarray) -> np.ndarray:
        if self.order is None:
            return per_place
        per_entry = np.empty_like(per_place)
        per_entry[self.order] = per_place
        return per_entry

    def entries_in(self, other: Pattern) -> np.ndarray:
        """Return the number that each entry has in another pattern, which must have the same positions."""
        if self.tensor_shape != other.tensor_shape or self.nnz != other.nnz:
            raise InputError(
                f"values must have the same pattern, of shape {self.tensor_shape} with {self.nnz:,} entries; "
                f"got shape {other.tensor_shape} with {other.nnz:,}"
            )
        if self.fingerprint != other.fingerprint:
            raise InputError("values must have the same pattern, but has its entries at other positions")
        return self.to_given_order(other.to_sorted_order(np.arange(self.nnz)))

    def to_scipy(self, sorted_values: np.ndarray) -> sp.csr_array:
        """Return a SciPy matrix that shares this pattern's arrays, and so must not be changed."""
        return sp.csr_array((sorted_values, self.indices, self.indptr), shape=self.shape)


class _Unsorted(Pattern):
    """A pattern that sorts its coordinates when its arrays are first read."""

    def __init__(self, shape: tuple[int, int], row: np.ndarray, col: np.ndarray, sort: Sort) -> None:
        self.shape, self.tensor_shape, self.nnz = shape, shape, len(row)
        self._sort: Callable[[], Sorted] = partial(sort, shape, row, col)

    def __getattr__(self, name: str) -> Any:
        """Sort the entries. Python calls this only while the arrays are missing."""
        if name not in ("indptr", "indices", "order"):
            raise AttributeError(name)
        self.indptr, self.indices, self.order = arrays = self._sort()
        self._sort = lambda: arrays  # frees the coordinates
        return getattr(self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pattern, (self.shape, self.indptr, self.indices, self.order)


def sort_with_scipy(shape: Any, row: np.ndarray, col: np.ndarray) -> Sorted:
    # With its own column for each entry, SciPy's conversion is a stable counting sort by row.
    places = np.arange(len(row), dtype=np.int32)
    by_row = sp.coo_array((col, (row, places)), shape=(shape[0], len(row))).tocsr()
    return _sort_rows(shape, by_row.indptr, by_row.data, by_row.indices)


def transpose_with_scipy(pattern: Pattern) -> Pattern:
    """Return the transpose, with its entries numbered as before."""
    numbers = np.arange(pattern.nnz, dtype=np.int32) if pattern.order is None else pattern.order
    by_column = pattern.to_scipy(numbers).tocsc()
    indptr, indices = (array.astype(np.int32, copy=False) for array in (by_column.indptr, by_column.indices))
    return Pattern(pattern.shape[::-1], indptr, indices, by_column.data)


def _sort_rows(shape: Any, indptr: np.ndarray, indices: np.ndarray, order: np.ndarray | None) -> Sorted:
    matrix = sp.csr_array((indices, indices, indptr), shape=shape)
    if order is None and matrix.has_sorted_indices:
        return indptr, indices, None
    places = np.arange(len(indices), dtype=np.int32)
    in_order = matrix.has_sorted_indices and order is not None and np.array_equal(order, places)
    matrix.data = places if order is None else order
    matrix.sort_indices()
    indptr, indices, order = (
        a.astype(np.int32, copy=False) for a in (matrix.indptr, matrix.indices, matrix.data)
    )
    return indptr, indices, None if in_order else order


def concatenated_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return each `range(start, start + length)`, one after another.

    >>> concatenated_ranges(np.array([7, 0, 2]), np.array([2, 0, 3])).tolist()
    [7, 8, 2, 3, 4]
    """
    places = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    places += np.arange(len(places))
    return places


def checked_shape(shape: Any) -> tuple[int, int]:
    rows, cols = _sides(shape, 2)
    if not (0 <= rows <= MAX_SIZE and 0 <= cols <= MAX_SIZE):
        raise InputError(f"shape {(rows, cols)} is outside the limit of 0 to {MAX_SIZE:,} on each side")
    return rows, cols


def checked_count(entries: int) -> int:
    if entries > MAX_SIZE:
        raise InputError(f"{entries:,} entries are over the limit of {MAX_SIZE:,}")
    return entries


def _sides(shape: Any, rank: int) -> tuple[int, ...]:
    with contextlib.suppress(TypeError):
        if rank and len(sides := tuple(map(operator.index, shape))) == rank:
            return sides
    raise InputError(f"shape must be {rank} integers, one for each array of coordinates; got {shape!r}")


def checked_indptr(indptr: ArrayLike, groups: int, nnz: int) -> np.ndarray:
    """Check and copy the pointers that split `nnz` entries into `groups` rows or columns."""
    pointers = integer_vector("indptr", indptr)
    if len(pointers) != groups + 1:
        raise InputError(f"indptr must have {groups + 1} elements, got {len(pointers)}")
    if (falls := np.flatnonzero(pointers[1:] < pointers[:-1])).size:
        raise InputError(f"indptr must not decrease, but does after position {falls[0]}")
    if pointers[0] != 0 or pointers[-1] != nnz:
        raise InputError(f"indptr must run from 0 to {nnz}, got {pointers[0]} to {pointers[-1]}")
    return pointers.astype(np.int32)


def _checked_indices(axis: str, indices: ArrayLike, size: int) -> np.ndarray:
    return indices_within(axis, indices, size).astype(np.int32)


def indices_within(axis: str, indices: ArrayLike, size: int) -> np.ndarray:
    array = integer_vector(f"{axis} indices", indices)
    # As unsigned numbers of 32 bits or more, negative ones are too large: one pass finds both faults.
    wide = array if array.itemsize >= 4 and array.dtype.isnative else array.astype(np.int64)
    limit = min(size, 2 ** (8 * wide.itemsize - 1))
    if checked_count(len(array)) and wide.view(f"u{wide.itemsize}").max() >= limit:
        entry = np.flatnonzero((array < 0) | (array >= size))[0]
        raise InputError(f"entry {entry} has {axis} {array[entry]}, outside the {size} {axis}s")
    return array


def integer_vector(name: str, given: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(given)
    except ValueError as error:
        raise InputError(f"{name} are not an array: {error}") from None
    if array.ndim != 1:
        raise InputError(f"{name} must have one axis, got shape {array.shape}")
    if array.size and array.dtype.kind not in "iu":
        raise InputTypeError(f"{name} must be integers, got {array.dtype}")
    return array
