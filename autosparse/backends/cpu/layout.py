"""A pattern packed in a format: the arrays that a kernel reads, and the map back to the entries.

The rows are cut into *chunks*, which threads work on. A chunk has one *section* for each column
panel that it touches, and a section is a run of the format's row blocks.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from autosparse.formats import chunks
from autosparse.formats.base import Format, Rows
from autosparse.formats.chunks import Segments
from autosparse.formats.orders import REORDERINGS
from autosparse.matrix.blocks import row_groups
from autosparse.matrix.integers import ceil_div
from autosparse.matrix.pattern import Pattern
from autosparse.matrix.symmetry import mirror_entries

# A line of `CpuLayout.sections` holds these, and then the three bases for each stream.
ROW_BLOCKS, FIRST_ROW, FIRST_COLUMN, STREAMS = range(4)
POINTER_BASE, INDEX_BASE, VALUE_BASE = BASES = range(3)

_NOTHING = np.empty(0, np.int32)
_SORT_WINDOW = 4096  # rows that are sorted by length together, so that none moves far
_MAX_ROW_SHARES, _FEW_ROWS = 4, 1024  # with `limits_rows`, a chunk may have the larger number of rows
_CHUNK_ENTRIES = 1 << 19  # on average at most, which bounds the temporary arrays of packing


@dataclass(frozen=True)
class CpuLayoutOptions:
    """The choices that decide a layout."""

    format: Format
    chunks: int
    split: str  # "rows", "work" or "entries"
    order: str  # "natural", "length" or one of `REORDERINGS`
    panel: int  # columns; 0 for no panels
    index_dtype: str
    limits_rows: bool = False  # whether no chunk may have many times its share of the rows
    mirrors: bool = False  # whether a symmetric pattern leaves out the blocks that others stand for

    @property
    def maps_rows(self) -> bool:
        """Whether row blocks name their rows (or columns), rather than take the next ones."""
        moved = self.order != "natural" or self.panel > 0 or self.split == "entries"
        return moved or self.format.follows_row_groups or self.format.levels[0] != "dense"

    @property
    def keeps_places(self) -> bool:
        """Whether it is plain CSR, which shares the pattern's arrays."""
        return self.format.is_plain and not self.maps_rows


@dataclass(frozen=True)
class CpuLayout:
    chunks: np.ndarray  # chunk c has sections chunks[c] to chunks[c + 1]
    bounds: np.ndarray  # and rows bounds[c] to bounds[c + 1], unless rows pass between chunks
    starts: np.ndarray  # the number of entries before each chunk, and last their total
    sections: np.ndarray
    rows: np.ndarray  # each row block's rows, if mapped; a row block that is not full repeats its first
    pointers: np.ndarray  # each row block's first step
    indices: np.ndarray  # columns, counted from the section's first
    offsets: np.ndarray  # of each slot's column from its index, in a format that has them
    spare_rows: np.ndarray  # the real row of each spare one (see `cut_long_rows`)
    entries: np.ndarray | None  # the caller's entry in each slot, or -1 for padding; None if they agree
    mirror_entries: np.ndarray | None = None  # each entry's mirror image, if any blocks were left out


def pack_pattern(pattern: Pattern, options: CpuLayoutOptions) -> CpuLayout:
    if options.keeps_places:
        return _as_it_is(pattern, options)
    if options.mirrors and (mirrors := mirror_entries(pattern)) is not None:
        return replace(_symmetric(pattern, options), mirror_entries=mirrors)
    segments, spare_rows = Segments.whole_rows(pattern), _NOTHING
    count = options.chunks * max(1, ceil_div(pattern.nnz, options.chunks * _CHUNK_ENTRIES))
    if options.order in REORDERINGS and pattern.nnz:
        segments = segments[REORDERINGS[options.order](pattern)]
    if options.format.follows_row_groups:
        segments = chunks.in_whole_row_blocks(segments, row_groups(pattern), options.format.height)
    if options.split == "entries":
        segments, spare_rows = chunks.cut_long_rows(segments, max(1, pattern.nnz // (16 * count)))
    multiple = 1 if options.split == "entries" else options.format.height
    starts = np.concatenate([[0], np.cumsum(segments.length)])
    bounds = _chunk_bounds(starts, count, multiple, options)
    packer = _Packer(pattern, options)
    for chunk in chunks.split(segments, bounds):
        packer.add(chunk)
        packer.end_chunk()
    first_rows = np.array(bounds)
    if options.format.follows_row_groups:  # so far they count the added rows too
        first_rows = np.append(segments.row, pattern.shape[0])[bounds].astype(np.int64)
    return packer.finish(first_rows, starts[bounds], spare_rows)


def _symmetric(pattern: Pattern, options: CpuLayoutOptions) -> CpuLayout:
    """Blocks are mirrored only within a chunk, so a large one is packed in several sections, and not cut."""
    height, rows, packer = options.format.height, Segments.whole_rows(pattern), _Packer(pattern, options)
    bounds = _chunk_bounds(pattern.indptr, options.chunks, height, options)
    for start, stop in pairwise(bounds):
        starts = pattern.indptr[start : stop + 1] - pattern.indptr[start]
        cuts = chunks.chunk_bounds(
            starts, 1 + starts.item(-1) // _CHUNK_ENTRIES, balanced=True, multiple=height
        )
        for section in chunks.split(rows[start:stop], cuts):
            packer.add(section, mirrored_blocks=range(start // height, stop // height))
        packer.end_chunk()
    return packer.finish(np.array(bounds), pattern.indptr[bounds], _NOTHING)


def _without_upper_blocks(
    segments: Segments, places: np.ndarray, rows: Rows, side: int, blocks: range
) -> tuple[np.ndarray, Rows]:
    """Leave out the entries above the diagonal of a square of blocks, and mark those below it as mirrored."""
    block_row, block_column = np.repeat(segments.row // side, segments.length), rows.columns // side
    inside = (block_column >= blocks.start) & (np.maximum(block_row, block_column) < blocks.stop)
    kept = ~inside | (block_column <= block_row)
    return places[kept], replace(rows.only(kept), mirrored=(inside & (block_column < block_row))[kept])


def _chunk_bounds(starts: np.ndarray, count: int, multiple: int, options: CpuLayoutOptions) -> list[int]:
    bounds = chunks.chunk_bounds(starts, count, balanced=options.split != "rows", multiple=multiple)
    if not options.limits_rows:
        return bounds
    most = max(_MAX_ROW_SHARES * ceil_div(bounds[-1], count * multiple), _FEW_ROWS) * multiple
    cuts = [cut for start, stop in pairwise(bounds) for cut in range(start + most, stop, most)]
    return sorted(bounds + cuts)


def _as_it_is(pattern: Pattern, options: CpuLayoutOptions) -> CpuLayout:
    bounds = _chunk_bounds(pattern.indptr, options.chunks, 1, options)
    sections = [[stop - start, start, 0, start, 0, 0] for start, stop in pairwise(bounds)]
    tables = np.arange(len(bounds)), np.array(bounds), pattern.indptr[bounds], np.array(sections).ravel()
    indices = pattern.indices.astype(options.index_dtype, copy=False)
    return CpuLayout(*tables, _NOTHING, pattern.indptr, indices, _NOTHING, _NOTHING, pattern.order)


def _append(array: np.ndarray, part: np.ndarray) -> int:
    """Append to an array in place, so that it is never in memory twice. Return where the part starts."""
    start = len(array)
    array.resize(start + part.size, refcheck=False)
    array[start:] = part.ravel()
    return start


class _Packer:
    """Packs one chunk after another."""

    def __init__(self, pattern: Pattern, options: CpuLayoutOptions) -> None:
        self._pattern, self._options = pattern, options
        self._width = options.panel or pattern.shape[1]
        self._chunks, self._section_count = [0], 0
        self._sections, self._indices = np.empty(0, "int64"), np.empty(0, options.index_dtype)
        self._rows, self._pointers = np.empty(0, "int32"), np.empty(0, "int32")
        self._entries = np.empty(0, "int32")
        self._offsets = np.empty(0, "uint8")

    def add(self, chunk: Segments, mirrored_blocks: range | None = None) -> None:
        """Pack rows as one section for each panel, and add those to the current chunk."""
        if not len(chunk):
            return
        options, height = self._options, self._options.format.height
        segments, panel = self._in_walking_order(chunk)
        panels, counts = np.unique(panel, return_counts=True)
        row_blocks = ceil_div(counts, height)
        segments = chunks.in_whole_row_blocks(segments, counts, height)
        first_row_block = np.cumsum(row_blocks) - row_blocks
        # The last panel slides left, so that all have the same width.
        first_column = np.minimum(panels * self._width, self._pattern.shape[1] - self._width)

        places = segments.places()
        columns = self._pattern.indices[places]
        if options.panel:
            columns = columns - np.repeat(np.repeat(first_column, row_blocks * height), segments.length)
        rows = Rows(segments.length, columns, self._width)
        if mirrored_blocks:
            places, rows = _without_upper_blocks(segments, places, rows, height, mirrored_blocks)
        streams = options.format.pack(rows)
        names, first_name = segments.row, 0 if options.format.by_columns else chunk.row[0]
        if not options.format.whole_rows:
            row_blocks, chosen = np.array([len(streams[0].steps)]), streams[0].row_blocks
            names = names if chosen is None else chosen + first_name
        first = first_row_block * height + (_append(self._rows, names) if options.maps_rows else first_name)

        fields = [row_blocks, first, first_column]
        numbers = places if self._pattern.order is None else self._pattern.order[places]
        for stream, step in zip(streams, options.format.steps, strict=True):
            pointers = np.concatenate([[0], np.cumsum(stream.steps)])
            entries = np.full(pointers[-1] * step.values, -1, np.int32)
            entries[stream.slots] = numbers if stream.entries is None else numbers[stream.entries]
            if options.format.shape.window:
                _append(self._offsets, np.zeros_like(entries) if stream.offsets is None else stream.offsets)
            fields += [
                _append(self._pointers, pointers) + first_row_block,
                _append(self._indices, stream.indices),
                _append(self._entries, entries),
            ]
        _append(self._sections, np.column_stack(np.broadcast_arrays(*fields)))
        self._section_count += len(panels)

    def end_chunk(self) -> None:
        self._chunks.append(self._section_count)

    def _in_walking_order(self, segments: Segments) -> tuple[Segments, np.ndarray]:
        panel = np.zeros(len(segments), np.int64)
        if self._options.panel:
            segments, panel = chunks.cut_at_panels(segments, self._pattern.indices, self._width)
        if self._options.order == "length":
            window = np.cumsum(np.diff(panel, prepend=0) != 0) + np.arange(len(segments)) // _SORT_WINDOW
            segments = segments[np.argsort((window << 32) - segments.length, kind="stable")]
        return segments, panel

    def finish(self, bounds: np.ndarray, starts: np.ndarray, spare_rows: np.ndarray) -> CpuLayout:
        arrays = self._sections, self._rows, self._pointers, self._indices, self._offsets
        return CpuLayout(np.array(self._chunks), bounds, starts, *arrays, spare_rows, self._entries)
