"""A pattern packed for a GPU: a list of work items, each a row (or a row of blocks) or a piece of one.

A block merges the pieces of a row that it holds. If several blocks hold pieces of it, each leaves its partial
result in a scratch array, and a second launch merges those.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from autosparse.formats import chunks
from autosparse.formats.base import Format, FormatShape, Rows
from autosparse.formats.chunks import Segments
from autosparse.formats.orders import REORDERINGS
from autosparse.matrix.integers import ceil_div
from autosparse.matrix.pattern import Pattern, checked_count, concatenated_ranges

# A line of `items` has the first step, the number of steps, the row block, and the scratch line or -1.
# A line of `merges` has scratch lines in place of steps.
FIRST, COUNT, ROW_BLOCK, SCRATCH_LINE = FIELDS = range(4)
INDEX_BASE, SLOT_BASE, MASK_BASE = BASES = range(3)  # a line of `bases`
MASK_BITS = 31  # in each int32 of `masks`

_PIECE_MULTIPLE = 8  # of a piece's steps, so that its unrolled loop has no idle turns


def rows_per_item(format: Format | FormatShape) -> int:
    """Return how many rows one lane works on. The rows of a slice go to different lanes."""
    return 1 if format.is_sliced else format.height


def has_single_entries(format: Format | FormatShape) -> bool:
    """Return whether a lane reads one entry at each step, and never padding."""
    return format.is_plain or format.is_sliced


@dataclass(frozen=True)
class CudaLayoutOptions:
    format: Format
    partitions: int  # of the columns
    longest: int  # the steps in a piece; 0 for any number
    block_items: int  # the pieces of a row that one block can merge
    spans_blocks: bool  # whether a row can have more pieces than that. If not, its pieces grow longer
    order: str

    @property
    def cuts(self) -> bool:
        return self.partitions > 1 or self.longest > 0

    @property
    def lists_items(self) -> bool:
        return self.cuts or self.order != "natural" or self.format.is_sliced


def _empty_table() -> np.ndarray:
    return np.empty(0, np.int32)


@dataclass
class CudaLayout:
    pointers: np.ndarray
    indices: np.ndarray
    entries: np.ndarray | None  # the caller's entry in each slot, or -1 for padding; None if they agree
    masks: np.ndarray = field(default_factory=_empty_table)  # which of each step's values are entries
    items: np.ndarray = field(default_factory=_empty_table)
    merges: np.ndarray = field(default_factory=_empty_table)
    bases: np.ndarray = field(default_factory=_empty_table)  # each stream's first index, slot and mask
    shared_items: int = 0  # the first so many are pieces that a block merges

    @property
    def streams(self) -> int:
        """The number of streams, which is how many pointers each row block has."""
        return len(self.bases) or 1

    @property
    def item_count(self) -> int:
        return len(self.items) or len(self.pointers) // self.streams - 1

    @property
    def scratch_lines(self) -> int:
        return int(self.merges[:, COUNT].sum()) if len(self.merges) else 0


def pack_pattern(pattern: Pattern, options: CudaLayoutOptions) -> CudaLayout:
    layout = CudaLayout(pattern.indptr, pattern.indices, pattern.order)
    if not has_single_entries(options.format):
        layout = _in_steps(pattern, options.format)
    if options.lists_items:  # the format then has one stream
        counts = np.diff(layout.pointers)
        rows = Segments(np.arange(len(counts)), layout.pointers[:-1], counts)
        if options.order in REORDERINGS and pattern.nnz:
            rows = rows[REORDERINGS[options.order](pattern)]
        _list_items(layout, rows, options, pattern.shape[1])
    if options.format.is_sliced:
        _interleave(layout, options.format, pattern.shape[1])
    return layout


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


def _leading_columns(layout: CudaLayout, format: Format) -> np.ndarray:
    """Return a column for each step, ascending within its row block, by which partitions are cut."""
    if has_single_entries(format):
        return layout.indices
    steps = np.diff(layout.pointers)
    row_block = np.repeat(np.arange(len(steps)) << 32, steps)
    return np.maximum.accumulate(row_block + layout.indices[:: format.steps[0].indices]) - row_block


def _list_items(layout: CudaLayout, rows: Segments, options: CudaLayoutOptions, columns: int) -> None:
    """List the work items by partition, so that those which run together read one part of the operand."""
    items, partition = rows, np.zeros(len(rows), np.int64)
    if options.partitions > 1:
        items, partition = chunks.cut_at_panels(
            rows, _leading_columns(layout, options.format), ceil_div(columns, options.partitions)
        )
        wanted = (items.length > 0) | (np.diff(layout.pointers)[items.row] == 0)
        items, partition = items[wanted], partition[wanted]
    in_block, blocks = _piece_counts(items.length, options)
    pieces = in_block * blocks
    if options.order == "length" or options.block_items > 1:
        size = items.length if options.order == "length" else pieces
        order = np.argsort((partition.astype(np.int64) << 32) - size, kind="stable")
        items, in_block, blocks, pieces = items[order], in_block[order], blocks[order], pieces[order]
    scratch_lines, layout.merges = _list_merges(np.repeat(items.row, blocks), len(rows))
    scratch_lines = np.repeat(scratch_lines, np.repeat(in_block, blocks))
    items = _cut(items, pieces, min(options.longest, _PIECE_MULTIPLE)) if options.longest else items
    layout.items = np.column_stack([items.start, items.length, items.row, scratch_lines]).astype(np.int32)
    layout.shared_items = int(pieces[in_block > 1].sum())


def _piece_counts(lengths: np.ndarray, options: CudaLayoutOptions) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's pieces in one block, and its number of such blocks.

    The first is a power of two. So when rows are listed from the longest, none straddles two blocks.
    """
    wanted = np.maximum(ceil_div(lengths, options.longest), 1) if options.longest else np.ones_like(lengths)
    in_block = np.minimum(1 << np.ceil(np.log2(wanted)).astype(np.int64), options.block_items)
    return in_block, ceil_div(wanted, in_block) if options.spans_blocks else np.ones_like(wanted)


def _cut(rows: Segments, pieces: np.ndarray, multiple: int) -> Segments:
    """Cut each row into so many pieces of one length. The last ones may be shorter, or empty."""
    length = np.repeat(ceil_div(rows.length, pieces * multiple) * multiple, pieces)
    whole = rows[np.repeat(np.arange(len(rows)), pieces)]
    skipped = np.minimum(concatenated_ranges(np.zeros_like(pieces), pieces) * length, whole.length)
    left = whole.length - skipped
    return Segments(whole.row, whole.start + np.where(left > 0, skipped, 0), np.minimum(left, length))


def _list_merges(row_of_part: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each part's scratch line, or -1 if it is its row's only one, and the table of merges."""
    per_row = np.bincount(row_of_part, minlength=rows)
    cut_parts, cut_rows = np.flatnonzero(per_row[row_of_part] > 1), np.flatnonzero(per_row > 1)
    scratch_line, lines = np.full(len(row_of_part), -1), per_row[cut_rows]
    scratch_line[cut_parts[np.argsort(row_of_part[cut_parts], kind="stable")]] = np.arange(len(cut_parts))
    first_lines, no_line = np.cumsum(lines) - lines, np.full_like(cut_rows, -1)
    return scratch_line, np.column_stack([first_lines, lines, cut_rows, no_line]).astype(np.int32)


def _interleave(layout: CudaLayout, format: Format, columns: int) -> None:
    """Pack the work items side by side in slices, so that neighbouring lanes read neighbouring slots."""
    items, height = layout.items, format.height
    places = concatenated_ranges(items[:, FIRST].astype(np.int64), items[:, COUNT])
    [stream] = format.pack(
        Rows(np.pad(items[:, COUNT], (0, -len(items) % height)), layout.indices[places], columns)
    )
    entries = np.full(checked_count(len(stream.indices) + height) - height, -1, np.int32)
    entries[stream.slots] = places if layout.entries is None else layout.entries[places]
    slices, lanes = np.divmod(np.arange(len(items)), height)
    items[:, FIRST] = (np.cumsum(stream.steps) - stream.steps)[slices] * height + lanes
    layout.indices, layout.entries = stream.indices, entries
