"""A pattern packed in a format: the arrays that a kernel reads, and the map back to the entries.

The rows are cut into *chunks*, which threads work on. A chunk has one *section* for each column
panel that it touches, and a section is a run of the format's row blocks.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from autosparse.backends.cpu.mirrors import find_mirrors
from autosparse.backends.cpu.packing import Source, generate_streams, has_passes
from autosparse.errors import CompileError
from autosparse.formats import chunks
from autosparse.formats.base import Format, Rows
from autosparse.formats.chunks import Segments
from autosparse.formats.orders import REORDERINGS, reordered
from autosparse.matrix.blocks import row_groups
from autosparse.matrix.integers import ceil_div
from autosparse.matrix.pattern import Pattern
from autosparse.matrix.symmetry import mirror_entries
from autosparse.ops.structural import Launcher

# A line of `CpuLayout.sections` holds these, and then the three bases for each stream.
ROW_BLOCKS, FIRST_ROW, FIRST_COLUMN, STREAMS = range(4)
POINTER_BASE, INDEX_BASE, VALUE_BASE = BASES = range(3)

_NOTHING = np.empty(0, np.int32)
_SORT_WINDOW, _NEARBY_WINDOW = 4096, 512  # rows that are sorted by length together, so that none moves far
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
    sorts_nearby: bool = False  # whether rows are sorted by length in smaller windows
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


def pack_pattern(pattern: Pattern, options: CpuLayoutOptions, passes: Launcher | None = None) -> CpuLayout:
    """Pack by generated passes, if they are given and can be had, or else by the format's NumPy code."""
    if options.keeps_places:
        return _as_it_is(pattern, options)
    if passes and pattern.nnz and has_passes(options.format):
        with contextlib.suppress(CompileError):
            return _pack(pattern, options, passes)
    return _pack(pattern, options, None)


def _pack(pattern: Pattern, options: CpuLayoutOptions, passes: Launcher | None) -> CpuLayout:
    count = options.chunks * max(1, ceil_div(pattern.nnz, options.chunks * _CHUNK_ENTRIES))
    mirrors = None
    if options.mirrors and pattern.shape[0] == pattern.shape[1]:
        bounds = _chunk_bounds(pattern.indptr, options.chunks, options.format.height, options)
        mirrors = find_mirrors(passes, pattern, bounds) if passes else mirror_entries(pattern)
        if mirrors is not None:  # blocks are mirrored only within a chunk, so a large one is not cut
            count = options.chunks
    segments, spare_rows = _ordered_rows(pattern, options), _NOTHING
    if options.split == "entries":
        segments, spare_rows = chunks.cut_long_rows(segments, max(1, pattern.nnz // (16 * count)))
    multiple = 1 if options.split == "entries" else options.format.height
    starts = np.concatenate([[0], np.cumsum(segments.length)])
    bounds = _chunk_bounds(starts, count, multiple, options)
    sections = [_sections_of(chunk, pattern, options) for chunk in chunks.split(segments, bounds)]
    first_sections = np.cumsum([0, *(len(each.row_blocks) for each in sections)])
    packer = _Packer(pattern, options, mirrors is not None)
    if passes:
        sections = [Sections.joined(sections)]  # which frees the parts
        packer.add_by_passes(passes, sections[0])
    else:
        for each in sections:
            packer.add_by_numpy(each)
    first_rows = np.array(bounds)
    if options.format.follows_row_groups:  # so far they count the added rows too
        first_rows = np.append(segments.row, pattern.shape[0])[bounds].astype(np.int64)
    return CpuLayout(
        first_sections,
        first_rows,
        starts[bounds],
        spare_rows=spare_rows,
        mirror_entries=mirrors,
        **packer.arrays,
    )


def _ordered_rows(pattern: Pattern, options: CpuLayoutOptions) -> Segments:
    rows, format = Segments.whole_rows(pattern), options.format
    if format.follows_row_groups:
        rows = chunks.in_whole_row_blocks(rows, row_groups(pattern), format.height)
    if options.order in REORDERINGS and pattern.nnz:
        rows = reordered(rows, pattern, options.order, format.height if format.keeps_row_blocks else 1)
    return rows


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


class Sections(NamedTuple):
    """Sections that are ready to be packed."""

    segments: Segments  # in walking order, and in whole row blocks
    row_blocks: np.ndarray  # in each section
    first_columns: np.ndarray

    @classmethod
    def joined(cls, parts: list[Sections]) -> Sections:
        segments, *tables = zip(*parts, strict=True)
        return cls(Segments.joined(segments), *map(np.concatenate, tables))


def _sections_of(chunk: Segments, pattern: Pattern, options: CpuLayoutOptions) -> Sections:
    """Return a section for each panel that a chunk touches."""
    counts, first_columns = np.array([len(chunk)]), np.zeros(1, np.int64)
    if not len(chunk):
        return Sections(chunk, counts[:0], first_columns[:0])
    if options.panel:
        chunk, panel = chunks.cut_at_panels(chunk, pattern.indices, options.panel)
        opens = np.flatnonzero(np.diff(panel, prepend=-1))
        panels, counts = panel[opens].astype(np.int64), np.diff(opens, append=len(panel))
        # The last panel slides left, so that all have the same width.
        first_columns = np.minimum(panels * options.panel, pattern.shape[1] - options.panel)
    if options.order == "length":
        chunk = chunk[
            _longest_first(chunk.length, counts, _NEARBY_WINDOW if options.sorts_nearby else _SORT_WINDOW)
        ]
    height = options.format.height
    return Sections(
        chunks.in_whole_row_blocks(chunk, counts, height), ceil_div(counts, height), first_columns
    )


def _longest_first(lengths: np.ndarray, counts: np.ndarray, window: int) -> np.ndarray:
    """Return the order that sorts rows by length, within each window and each run of `counts` rows."""
    order = np.empty(len(lengths), np.int64)
    cuts = np.union1d(np.arange(0, len(lengths), window), np.cumsum(counts)).tolist()
    keys = ~np.minimum(lengths, 0xFFFF).astype(np.uint16)  # NumPy sorts up to 16 bits by radix
    for start, stop in pairwise(cuts):
        np.add(keys[start:stop].argsort(kind="stable"), start, out=order[start:stop])
    return order


class _Packer:
    """Collects packed sections, and the table that says where each lies."""

    def __init__(self, pattern: Pattern, options: CpuLayoutOptions, mirrors: bool) -> None:
        self._pattern, self._options, self._mirrors = pattern, options, mirrors
        self._format, self._width = options.format, options.panel or pattern.shape[1]
        dtypes = {"sections": "int64", "indices": options.index_dtype, "offsets": "uint8"}
        dtypes |= dict.fromkeys(("rows", "pointers", "entries"), "int32")
        self.arrays = {name: np.empty(0, dtype) for name, dtype in dtypes.items()}

    def add_by_passes(self, passes: Launcher, sections: Sections) -> None:
        """Pack all of a matrix's sections at once."""
        (segments, row_blocks, first_columns), pattern = sections, self._pattern
        bounds = np.concatenate([[0], np.cumsum(row_blocks)])
        source = Source(
            bounds,
            first_columns,
            self._width,
            segments.start,
            segments.length,
            pattern.indices,
            pattern.order,
        )
        streams = generate_streams(passes, self._format, source, self._options.index_dtype, self._mirrors)
        self.arrays |= {
            "pointers": streams.pointers.ravel(),
            "indices": streams.indices,
            "entries": streams.entries,
        }
        if streams.offsets is not None:
            self.arrays["offsets"] = streams.offsets
        bases = [(n * streams.pointers.shape[1], *each) for n, each in enumerate(streams.bases)]
        self._add_sections(sections, bases)

    def add_by_numpy(self, sections: Sections) -> None:
        """Pack one chunk's sections."""
        segments, row_blocks, first_columns = sections
        if not len(segments):
            return
        format, places, first_row = self._format, segments.places(), int(segments.row[0])
        columns = self._pattern.indices[places]
        if self._options.panel:
            columns = columns - np.repeat(
                np.repeat(first_columns, row_blocks * format.height), segments.length
            )
        square = range(
            first_row, min(first_row + len(segments), self._width // format.height * format.height)
        )
        streams = format.pack(Rows(segments.length, columns, self._width, square if self._mirrors else None))
        numbers, bases = places if self._pattern.order is None else self._pattern.order[places], []
        for stream, step in zip(streams, format.steps, strict=True):
            pointers = np.concatenate([[0], np.cumsum(stream.steps)])
            entries = np.full(pointers[-1] * step.values, -1, np.int32)
            entries[stream.slots] = numbers if stream.entries is None else numbers[stream.entries]
            if format.shape.window:
                self._append("offsets", np.zeros_like(entries) if stream.offsets is None else stream.offsets)
            parts = {"pointers": pointers, "indices": stream.indices, "entries": entries}
            bases.append(tuple(self._append(name, part) for name, part in parts.items()))
        if not format.whole_rows:  # its row blocks are of its own choosing, and may be columns
            count, chosen = len(streams[0].steps), streams[0].row_blocks
            names = (np.arange(count) if chosen is None else chosen) + (0 if format.by_columns else first_row)
            self._add_sections(sections._replace(row_blocks=np.array([count])), bases, names)
        else:
            self._add_sections(sections, bases)

    def _add_sections(self, sections: Sections, bases: list[Any], names: np.ndarray | None = None) -> None:
        """`bases` has each stream's first pointer, index and slot. `names` replace the segments' rows."""
        names = sections.segments.row if names is None else names
        first_row_block = np.cumsum(sections.row_blocks) - sections.row_blocks
        first_name = self._append("rows", names) if self._options.maps_rows else names[:1].sum()
        fields = [
            sections.row_blocks,
            first_name + first_row_block * self._format.height,
            sections.first_columns,
        ]
        for pointer, index, slot in bases:
            fields += [pointer + first_row_block, index, slot]
        self._append("sections", np.column_stack(np.broadcast_arrays(*fields)))

    def _append(self, name: str, part: np.ndarray) -> int:
        """Append to an array in place, so that it is never in memory twice. Return where the part starts."""
        start = len(array := self.arrays[name])
        array.resize(start + part.size, refcheck=False)
        array[start:] = part.ravel()
        return start
