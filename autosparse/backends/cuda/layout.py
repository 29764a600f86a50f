"""A pattern packed for a GPU: a list of units, each a row (or a row of blocks) or a piece of one.

The pieces of a row that was cut leave their totals in lines of a spare array, which are then merged.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from autosparse.formats import chunks
from autosparse.formats.base import Format, Rows
from autosparse.formats.chunks import Segments
from autosparse.formats.sell import Sell
from autosparse.matrix.pattern import Pattern, checked_count, concatenated_ranges

# A line of `units` or `merges`: the first step or spare line, their count, the row, the spare line or -1.
FIRST, COUNT, HOME, SPARE = FIELDS = range(4)
MASK_BITS = 31  # in each int32 of `masks`

_UNIT_COST = 2  # the work of starting and storing a unit, in steps


def unit_height(format: Format) -> int:
    """The rows that one lane works on. Those of a slice have indices of their own, and go to other lanes."""
    return 1 if isinstance(format, Sell) else format.height


@dataclass(frozen=True)
class CudaLayoutOptions:
    format: Format
    partitions: int  # of the columns
    longest: int  # the steps in a piece; 0 for any number
    order: str
    share: int  # the work of one warp, in steps; 0 for one unit to a group

    @property
    def cuts(self) -> bool:
        return self.partitions > 1 or self.longest > 0

    @property
    def lists_units(self) -> bool:
        return self.cuts or self.order != "natural" or isinstance(self.format, Sell)


def _none() -> np.ndarray:
    return np.empty(0, np.int32)


@dataclass
class CudaLayout:
    pointers: np.ndarray
    indices: np.ndarray
    entries: np.ndarray | None  # the caller's entry in each slot, or -1 for padding; None if they agree
    masks: np.ndarray = field(default_factory=_none)  # which of each step's values are entries
    units: np.ndarray = field(default_factory=_none)
    merges: np.ndarray = field(default_factory=_none)
    shares: np.ndarray = field(default_factory=_none)  # warp w takes units shares[w] to shares[w + 1]

    @property
    def unit_count(self) -> int:
        return len(self.units) or len(self.pointers) - 1

    @property
    def spare_lines(self) -> int:
        return int(self.merges[:, COUNT].sum()) if len(self.merges) else 0


def pack_pattern(pattern: Pattern, how: CudaLayoutOptions) -> CudaLayout:
    pieces = CudaLayout(pattern.indptr, pattern.indices, pattern.order)
    if how.format.is_tiled:
        pieces = _in_blocks(pattern, how.format)
    counts = np.diff(pieces.pointers)
    if how.lists_units:
        rows = Segments(np.arange(len(counts)), pieces.pointers[:-1], counts)
        if how.order == "neighbours" and pattern.nnz:
            rows = rows[chunks.neighbour_order(pattern)]
        _list_units(pieces, rows, how, pattern.shape[1])
        counts = pieces.units[:, COUNT]
    if isinstance(how.format, Sell):
        _interleave(pieces, how.format, pattern.shape[1])
    if how.share:
        work = np.cumsum(counts + np.int64(_UNIT_COST))
        marks = np.arange(0, work.max(initial=0) + how.share, how.share)
        pieces.shares = np.unique(work.searchsorted(marks, side="right")).astype(np.int32)
    return pieces


def _in_blocks(pattern: Pattern, format: Format) -> CudaLayout:
    lengths = np.pad(pattern.row_lengths, (0, -pattern.shape[0] % format.height))
    [stream], values = format.pack(Rows(lengths, pattern.indices, pattern.shape[1])), format.steps[0].values
    entries = np.full(checked_count(len(stream.indices) * values), -1, np.int32)
    entries[stream.slots] = np.arange(pattern.nnz) if pattern.order is None else pattern.order
    bits = (entries >= 0).reshape(-1, values) << np.arange(values, dtype=np.int32) % MASK_BITS
    masks = np.add.reduceat(bits, range(0, values, MASK_BITS), axis=1, dtype=np.int32)
    pointers = np.concatenate([[0], np.cumsum(stream.steps)])
    return CudaLayout(pointers.astype(np.int32), stream.indices.astype(np.int32), entries, masks)


def _list_units(pieces: CudaLayout, rows: Segments, how: CudaLayoutOptions, columns: int) -> None:
    """The units come by partition, so that those which run together read the same part of the operand."""
    units, partition = rows, np.zeros(len(rows), np.int64)
    if how.partitions > 1:
        units, partition = chunks.cut_at_panels(rows, pieces.indices, -(-columns // how.partitions))
        wanted = (units.length > 0) | (np.diff(pieces.pointers)[units.row] == 0)
        units, partition = units[wanted], partition[wanted]
    if how.longest:
        counts = np.maximum(-(-units.length // how.longest), 1)
        whole = np.repeat(np.arange(len(units)), counts)
        skipped, units = concatenated_ranges(0 * counts, counts) * how.longest, units[whole]
        units = Segments(units.row, units.start + skipped, np.minimum(units.length - skipped, how.longest))
        partition = partition[whole]
    if how.order == "length":
        units = units[np.argsort((partition.astype(np.int64) << 32) - units.length, kind="stable")]
    per_row = np.bincount(units.row, minlength=len(rows))
    cut, homes = np.flatnonzero(per_row[units.row] > 1), np.flatnonzero(per_row > 1)
    spare, lines = np.full(len(units), -1), per_row[homes]
    spare[cut[np.argsort(units.row[cut], kind="stable")]] = np.arange(len(cut))
    pieces.units = np.column_stack([units.start, units.length, units.row, spare]).astype(np.int32)
    pieces.merges = np.column_stack([np.cumsum(lines) - lines, lines, homes, 0 * homes - 1]).astype(np.int32)


def _interleave(pieces: CudaLayout, format: Sell, columns: int) -> None:
    """Pack the units side by side in slices, so that neighbouring lanes read neighbouring slots."""
    units, height = pieces.units, format.height
    places = concatenated_ranges(units[:, FIRST].astype(np.int64), units[:, COUNT])
    [stream] = format.pack(
        Rows(np.pad(units[:, COUNT], (0, -len(units) % height)), pieces.indices[places], columns)
    )
    entries = np.full(checked_count(len(stream.indices) + height) - height, -1, np.int32)
    entries[stream.slots] = places if pieces.entries is None else pieces.entries[places]
    slices, lanes = np.divmod(np.arange(len(units)), height)
    units[:, FIRST] = (np.cumsum(stream.steps) - stream.steps)[slices] * height + lanes
    pieces.indices, pieces.entries = stream.indices, entries
