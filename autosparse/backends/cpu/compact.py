"""The SpMV format that streams the fewest bytes, by rule, for a solver that cannot wait for a prediction.

It reads only a sample of the pattern, since all of its features take as long as a hundred products.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from autosparse.backends.cpu.effort import call_seconds
from autosparse.backends.defaults import default_config, with_defaults
from autosparse.knobs import Config, Value
from autosparse.matrix.blocks import fill_by_side, row_groups
from autosparse.matrix.codings import CODINGS
from autosparse.matrix.features import Sample
from autosparse.matrix.pattern import Pattern
from autosparse.schedule.workload import Workload

_LOADING, _PACKING = 0.02, 10e-9  # seconds, and seconds for each entry
_ROWS_IN_A_CHUNK, _MOST_CHUNKS = 1 << 14, 64  # a chunk's part of the vectors stays in the L2 cache
_MOST_FILL, _MOSTLY, _LARGEST_SIDE = 1.25, 0.8, 8
_SLICE, _STRIP, _SORTED_ROWS, _SAMPLED_ROWS = 8, 16, 512, 2048
# What an index and the start of a row block cost, in bytes that could be streamed meanwhile.
_INDEX_BYTES, _ROW_BYTES = 8, 40


class Compact(NamedTuple):
    config: Config
    calls_to_repay: float


class _Layout(NamedTuple):
    """A format with its knobs, and what it stores for each entry."""

    choices: dict[str, Value]
    values: float = 1
    indices: float = 1
    height: int = 1


def packing_in_calls(workload: Workload) -> float:
    """Estimate how many calls of the default kernel take as long as packing the matrix."""
    return (_LOADING + _PACKING * workload.pattern.nnz) / call_seconds(workload)


def compact_config(workload: Workload) -> Compact:
    """Return blocks, diagonal strips or slices, with the coding and the symmetry that the workload has."""
    pattern, plain = workload.pattern, _Layout({"format": "csr"})
    layout = _blocks(workload) or _slices(pattern) or plain
    chunks = min(_MOST_CHUNKS, pattern.shape[0] // workload.threads // _ROWS_IN_A_CHUNK)
    coding = workload.coding if workload.coding in CODINGS else None  # scales take passes of their own
    schedule: dict[str, Value] = {
        "chunks": max(chunks, default_config(workload)["chunks"]),
        "coding": coding or "plain",
        "index_bits": 16,
        "stream": False,  # a solver reads the result at once
    }
    value_bytes = np.dtype(CODINGS[coding].dtype or "int8" if coding else workload.dtype).itemsize
    saving = 1 - _cost(layout, value_bytes, pattern) / _cost(plain, workload.dtype.itemsize, pattern)
    calls = packing_in_calls(workload) / saving if saving > 0 else np.inf
    return Compact(with_defaults(schedule | layout.choices, workload), calls)


def _cost(layout: _Layout, value_bytes: int, pattern: Pattern) -> float:
    return (
        layout.values * value_bytes
        + layout.indices * _INDEX_BYTES
        + _ROW_BYTES / layout.height / pattern.row_mean
    )


def _blocks(workload: Workload) -> _Layout | None:
    """Return the matrix's own square blocks, whose side is judged from rows in its middle."""
    pattern = workload.pattern
    indptr = pattern.indptr[pattern.shape[0] // 2 :][: _SAMPLED_ROWS + 1]
    shape, indices = (len(indptr) - 1, pattern.shape[1]), pattern.indices[indptr[0] : indptr[-1]]
    groups = row_groups(Pattern(shape, indptr - indptr[0], indices, None))
    usual = int(np.bincount(groups, groups).argmax())
    if (side := max(n for n in range(1, _LARGEST_SIDE + 1) if usual % n == 0)) == 1:
        return None
    sample, block = Sample(pattern, stripe=16 * side), {"block_rows": side, "block_cols": side}
    if (blocks := sample.blocks_per_entry(side, side)) * side**2 <= _MOST_FILL:
        if not workload.is_symmetric:
            return _Layout({"format": "bsr", **block}, blocks * side**2, blocks, side)
        choices: dict[str, Value] = {"format": "sbsr", "block_size": side, "chunks": 1, "prefetch": 16}
        return _Layout(choices, blocks * side**2 / 2, blocks / 2, side)
    groups = row_groups(pattern)
    entries = groups * pattern.row_lengths[np.cumsum(groups) - 1]
    fill = fill_by_side(groups, entries)[side - 1] * sample.column_run_fill()[side - 1]
    return _Layout({"format": "ubsr", **block}, fill, fill / side**2, side) if fill <= _MOST_FILL else None


def _slices(pattern: Pattern) -> _Layout | None:
    """Return diagonal strips, or else slices of sorted rows, unless a few long rows would pad either."""
    share = Sample(pattern).diagonal_share(_STRIP)
    if share > _MOSTLY and (fill := _padding(pattern, _STRIP, _STRIP)) <= _MOST_FILL:
        indices = fill * (share / _STRIP + 1 - share)
        return _Layout({"format": "dia", "slice_height": _STRIP}, fill, indices, _STRIP)
    if (fill := _padding(pattern, _SLICE, _SORTED_ROWS)) <= _MOST_FILL:
        return _Layout({"format": "sell", "slice_height": _SLICE, "order": "length"}, fill, fill, _SLICE)
    return None


def _padding(pattern: Pattern, height: int, window: int) -> float:
    """Return the fill of slices of this height, if rows are sorted by length within windows of so many."""
    lengths = np.pad(pattern.row_lengths, (0, -pattern.shape[0] % window)).reshape(-1, window)
    longest = lengths.max(axis=1) if window == height else np.sort(lengths)[:, height - 1 :: height]
    return height * int(longest.sum()) / pattern.nnz
