"""Checking and sorting a caller's pattern on its GPU, with no wait.

The host cannot learn without waiting whether a tensor has changed, so a caller's pattern is sorted at every
call. For the same reason a bad index is a device-side assertion, as it is in torch's own indexing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from autosparse.errors import InputError, InputTypeError
from autosparse.matrix.pattern import checked_count, checked_shape
from autosparse.runtime.device_csr import DeviceCsr

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)

_sorts_by_storage: Any = WeakIdKeyDictionary()  # of the patterns that no caller can reach


def keep_sorted(index: Any) -> Any:
    """Promise that nobody will change these coordinates, so that each sort of them is done once."""
    if not torch.compiler.is_compiling():
        _sorts_by_storage[index.untyped_storage()] = {}
    return index


def sorted_pattern(
    pattern: Sequence[Any], rows: int, cols: int, transposed: bool, by_column: bool
) -> DeviceCsr:
    """Return a pattern, as `graphs` describes it, or its transpose as CSR.

    A row's entries keep the caller's order, unless they are to be sorted `by_column`.
    """
    kept = _sorts_by_storage.get(pattern[0].untyped_storage(), {})
    if (key := (rows, cols, transposed, by_column)) not in kept:
        row, col = _coordinates(pattern, *checked_shape((rows, cols)))
        kept[key] = (
            _sort(col, row, cols, rows, by_column) if transposed else _sort(row, col, rows, cols, by_column)
        )
    return kept[key]


def _coordinates(pattern: Sequence[Any], rows: int, cols: int) -> tuple[Any, Any]:
    """Return the row and the column of each entry as int32, in the caller's order."""
    for tensor in pattern:
        if tensor.dtype not in _INTEGERS and tensor.numel():
            raise InputTypeError(f"the pattern's indices must be integers, got {tensor.dtype}")
    coords = pattern[0].long() if len(pattern) == 1 else _expand_csr(rows, *pattern)
    if coords.dim() != 2 or len(coords) != 2:
        raise InputError(f"index must have shape (2, entries), got {tuple(coords.shape)}")
    if checked_count(coords.shape[1]):
        lowest, highest = torch.aminmax(coords, dim=1)
        in_range = (lowest.min() >= 0) & (highest[0] < rows) & (highest[1] < cols)
        torch._assert_async(in_range, f"autosparse: an index is outside the matrix's shape {(rows, cols)}")
    return coords.to(torch.int32, memory_format=torch.contiguous_format).unbind()


def _expand_csr(rows: int, indptr: Any, indices: Any, order: Any = None) -> Any:
    if indptr.shape != (rows + 1,) or indices.dim() != 1:
        shapes = f"{tuple(indptr.shape)} and {tuple(indices.shape)}"
        raise InputError(f"indptr must have {rows + 1} elements and indices one axis, got shapes {shapes}")
    indptr = indptr.long().contiguous()
    is_valid = (indptr[0] == 0) & (indptr[-1] == len(indices)) & (indptr[1:] >= indptr[:-1]).all()
    torch._assert_async(is_valid, "autosparse: indptr must rise from 0 to the number of entries")
    places = torch.arange(len(indices), device=indices.device)
    coords = torch.stack([torch.searchsorted(indptr[1:], places, right=True), indices.long()])
    return coords if order is None else coords[:, order.argsort()]


def _sort(row: Any, col: Any, rows: int, cols: int, by_column: bool) -> DeviceCsr:
    if by_column:
        order = torch.argsort(row.long() * cols + col, stable=True)
        entry_rows = row[order]
    else:
        entry_rows, order = torch.sort(row, stable=True)
    row_numbers = torch.arange(rows + 1, dtype=torch.int32, device=row.device)
    indptr = torch.searchsorted(entry_rows, row_numbers, out_int32=True)
    return DeviceCsr(indptr, col[order], order.int(), entry_rows)
