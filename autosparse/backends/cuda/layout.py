"""A pattern packed for a GPU: a list of units, each a row (or a row of blocks) or a piece of one.

The pieces of a row that was cut leave their totals in lines of a spare array, which are then merged.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from autosparse.formats import chunks
from autosparse.formats.base import Format, FormatShape, Rows
from autosparse.formats.chunks import Segments
from autosparse.matrix.integers import ceil_div
from autosparse.matrix.pattern import Pattern, checked_count, concatenated_ranges

# A line of `units` or `merges`: the first step or spare line, their count, the row, the spare line or -1.
FIRST, COUNT, HOME, SPARE = FIELDS = range(4)
INDEX_BASE, SLOT_BASE, MASK_BASE = BASES = range(3)  # a line of `bases`
MASK_BITS = 31  # in each int32 of `masks`

_UNIT_COST = 2  # the work of starting and storing a unit, in steps


def unit_height(format: Format | FormatShape) -> int:
    """The rows that one lane works on. Those of a slice have indices of their own, and go to other lanes."""
    return 1 if format.is_sliced else format.height


def has_single_entries(format: Format | FormatShape) -> bool:
    """Return whether a lane reads one entry at each step, and never padding."""
    return format.is_plain or format.is_sliced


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
        return self.cuts or self.order != "natural" or self.format.is_sliced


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
    bases: np.ndarray = field(default_factory=_none)  # each stream's first index, slot and mask

    @property
    def streams(self) -> int:
        """The number of streams, which is how many pointers each row block has."""
        return len(self.bases) or 1

    @property
    def unit_count(self) -> int:
        return len(self.units) or len(self.pointers) // self.streams - 1

    @property
    def spare_lines(self) -> int:
        return int(self.merges[:, COUNT].sum()) if len(self.merges) else 0


def pack_pattern(pattern: Pattern, how: CudaLayoutOptions) -> CudaLayout:
    pieces = CudaLayout(pattern.indptr, pattern.indices, pattern.order)
    if not has_single_entries(how.format):
        pieces = _in_steps(pattern, how.format)
    counts = np.diff(pieces.pointers.reshape(-1, pieces.streams), axis=0).sum(axis=1, dtype=np.int32)
    if how.lists_units:
        rows = Segments(np.arange(len(counts)), pieces.pointers[:-1], counts)
        if how.order == "neighbours" and pattern.nnz:
            rows = rows[chunks.neighbour_order(pattern)]
        _list_units(pieces, rows, how, pattern.shape[1])
        counts = pieces.units[:, COUNT]
    if how.format.is_sliced:
        _interleave(pieces, how.format, pattern.shape[1])
    if how.share:
        work = np.cumsum(counts + np.int64(_UNIT_COST))
        marks = np.arange(0, work.max(initial=0) + how.share, how.share)
        pieces.shares = np.unique(work.searchsorted(marks, side="right")).astype(np.int32)
    return pieces


def _in_steps(pattern: Pattern, format: Format) -> CudaLayout:
    """Pack the format's streams one after another, with a bit for each value that says it is no padding."""
    lengths = np.pad(pattern.row_lengths, (0, -pattern.shape[0] % format.height))
    numbers = np.arange(pattern.nnz, dtype=np.int32) if pattern.order is None else pattern.order
    streams = format.pack(Rows(lengths, pattern.indices, pattern.shape[1]))
    pointers, indices, entries, masks = [], [], [], []
    for stream, step in zip(streams, format.steps, strict=True):
        slots = np.full(checked_count(int(stream.steps.sum()) * step.values), -1, np.int32)
        slots[stream.slots] = numbers if stream.entries is None else numbers[stream.entries]
        bits = (slots >= 0).reshape(-1, step.values) << np.arange(step.values, dtype=np.int32) % MASK_BITS
        pointers.append(np.cumsum(np.append(0, stream.steps)))
        indices.append(stream.indices)
        entries.append(slots)
        masks.append(np.add.reduceat(bits, range(0, step.values, MASK_BITS), axis=1).ravel())
    tables = indices, entries, masks
    bases = np.column_stack([np.cumsum([0, *map(len, parts)])[:-1] for parts in tables])
    all_indices, all_entries, all_masks = (
        np.concatenate(parts).astype(np.int32, copy=False) for parts in tables
    )
    checked_count(len(all_entries))
    by_row_block = np.column_stack(pointers).astype(np.int32).ravel()
    return CudaLayout(by_row_block, all_indices, all_entries, all_masks, bases=bases.astype(np.int32))


def _leading_columns(pieces: CudaLayout, format: Format) -> np.ndarray:
    """Return a column for each step, ascending within its row block, by which partitions are cut."""
    if has_single_entries(format):
        return pieces.indices
    steps = np.diff(pieces.pointers)
    row_block = np.repeat(np.arange(len(steps)) << 32, steps)
    return np.maximum.accumulate(row_block + pieces.indices[:: format.steps[0].indices]) - row_block


def _list_units(pieces: CudaLayout, rows: Segments, how: CudaLayoutOptions, columns: int) -> None:
    """The units come by partition, so that those which run together read the same part of the operand."""
    units, partition = rows, np.zeros(len(rows), np.int64)
    if how.partitions > 1:
        units, partition = chunks.cut_at_panels(
            rows, _leading_columns(pieces, how.format), ceil_div(columns, how.partitions)
        )
        wanted = (units.length > 0) | (np.diff(pieces.pointers)[units.row] == 0)
        units, partition = units[wanted], partition[wanted]
    if how.longest:
        counts = np.maximum(ceil_div(units.length, how.longest), 1)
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


def _interleave(pieces: CudaLayout, format: Format, columns: int) -> None:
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
