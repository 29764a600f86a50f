"""A pattern with its values, taken from the matrix types of other libraries."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from autosparse.errors import InputError
from autosparse.matrix.pattern import Pattern, checked_indptr, sort_with_scipy


class Entries(NamedTuple):
    """A matrix as it was read: its pattern and its values."""

    pattern: Pattern
    values: Any  # in the caller's order, not yet copied; None for all ones


def in_row_order(entries: Entries) -> Entries:
    """Return the same matrix with its entries sorted by row and then column, as `to_scipy` has them."""
    pattern, values = entries
    if pattern.order is None:
        return entries
    values = None if values is None else pattern.to_sorted_order(values)
    return Entries(Pattern(pattern.shape, pattern.indptr, pattern.indices, None), values)


def from_scipy(matrix: Any) -> Entries:
    """Convert a SciPy matrix.

    Its indices are checked first, since SciPy's conversions may crash on bad ones.
    """
    if matrix.ndim != 2:
        raise InputError(f"a matrix must have two axes, got shape {matrix.shape}")
    if matrix.format in ("csr", "csc"):
        return from_compressed(matrix.format, matrix.indptr, matrix.indices, matrix.data, matrix.shape)
    if matrix.format == "bsr":
        blocks = (side // block for side, block in zip(matrix.shape, matrix.blocksize, strict=True))
        Pattern.from_csr(matrix.indptr, matrix.indices, tuple(blocks))
    coo = matrix.tocoo(copy=False)
    return Entries(Pattern.from_coo(coo.row, coo.col, coo.shape), coo.data)


def from_compressed(layout: str, indptr: Any, indices: Any, values: Any, shape: Any) -> Entries:
    if layout == "csr":
        return Entries(Pattern.from_csr(indptr, indices, shape), values)
    lengths = np.diff(checked_indptr(indptr, shape[1], len(indices)))
    return Entries(Pattern.from_coo(indices, np.repeat(np.arange(shape[1]), lengths), shape), values)


def from_triangle(
    shape: tuple[int, int], row: np.ndarray, col: np.ndarray, values: Any, symmetry: str
) -> Entries:
    """Return a "general" file's entries as they are, or else with their mirror images, in row order."""
    if symmetry == "general":
        return Entries(Pattern.from_coo(row, col, shape, sort_with_scipy), values)  # sorting waits for a use
    off = row != col
    row, col = np.append(row, col[off]), np.append(col, row[off])
    if symmetry == "skew-symmetric":
        values = np.ones(len(off)) if values is None else values
        values = np.append(values, -values[off])
    elif values is not None:
        values = np.append(values, values[off].conj() if symmetry == "hermitian" else values[off])
    return in_row_order(Entries(Pattern.from_coo(row, col, shape), values))


def from_sparse_torch(tensor: Any) -> Entries:
    if tensor.dim() != 2 or tensor.dense_dim():
        raise InputError(f"a matrix must have two sparse axes, got shape {tuple(tensor.shape)}")
    layout = str(tensor.layout).removeprefix("torch.sparse_")
    if layout in ("csr", "csc"):
        parts = ("crow", "col") if layout == "csr" else ("ccol", "row")
        indptr, indices = (getattr(tensor, f"{part}_indices")().cpu() for part in parts)
        return from_compressed(layout, indptr, indices, tensor.values(), tensor.shape)
    coo = tensor.to_sparse_coo()
    if coo.requires_grad:  # torch has a gradient only for the values of a coalesced tensor
        coo = coo.coalesce()
    values = coo.values() if coo.requires_grad else coo._values()
    row, col = coo._indices().cpu()  # unlike indices(), these keep duplicates and the order
    return Entries(Pattern.from_coo(row, col, coo.shape), values)


def from_dense(array: np.ndarray) -> Entries:
    if array.ndim != 2:
        raise InputError(f"a matrix must have two axes, got shape {array.shape}")
    row, col = array.nonzero()
    return Entries(Pattern.from_coo(row, col, array.shape), array[row, col])
