"""Packing by generated passes. They read a format's shape as they run, so a few serve all formats.

There is a task for each section. The streams are the same as those of the format's own `pack`.
"""

from __future__ import annotations

from typing import Any, NamedTuple, cast

import numpy as np

from autosparse.formats.base import Format
from autosparse.formats.sell import Sell
from autosparse.formats.tiles import LEFT_OUT, LEFT_OVER, Tiled
from autosparse.matrix.blocks import MAX_SIDE
from autosparse.matrix.pattern import checked_count
from autosparse.ops.structural import Launcher, PassBuilder
from autosparse.runtime.arrays import aligned_empty

_END = 1 << 40  # follows each row's last column


class Source(NamedTuple):
    """The rows to pack, in whole row blocks. Section `n` has row blocks `bounds[n]` to `bounds[n + 1]`."""

    bounds: Any
    first_columns: Any  # of each section
    width: Any  # the columns in a section
    starts: Any  # each row's first place in `columns`
    lengths: Any
    columns: Any
    order: Any  # the caller's entry at each place, or None if they agree


class Streams(NamedTuple):
    """The arrays of all streams, in which one stream follows another."""

    pointers: Any  # a line for each stream, with each row block's first step and then their number
    bases: Any  # a line for each stream, with its first index and its first slot
    indices: Any
    entries: Any
    offsets: Any  # None in a format without them


def has_passes(format: Format) -> bool:
    """Return whether the format is packed in one of the ways that the passes know."""
    return format.is_plain or type(format).pack in (Sell.pack, Tiled.pack)


def generate_streams(
    launch: Launcher, format: Format, source: Source, index_dtype: str, mirrors: bool
) -> Streams:
    """With `mirrors`, the rows are a symmetric pattern's, in their own order."""
    height, sections = format.height, len(source.first_columns)
    pointers = np.zeros((len(format.steps), len(source.lengths) // height + 1), np.int32)
    if isinstance(format, Tiled):
        function, shape = _pack_tiles, _TileShape.of(format, pointers.shape[1], mirrors)
        launch(function, sections, *source[:-1], None, pointers, None, None, None, None, *shape)
    else:
        function, shape = _pack_slices, (height,)  # type: ignore[assignment]
        pointers[0, 1:] = source.lengths if format.is_plain else _slice_lengths(cast(Sell, format), source)
    steps = pointers.sum(axis=1, dtype=np.int64)
    checked_count(steps.max())
    sizes = np.array([(step.indices, step.values) for step in format.steps]) * steps[:, None]
    index_count, slot_count = sizes.sum(axis=0).tolist()
    streams = Streams(
        np.cumsum(pointers, axis=1, out=pointers),
        np.cumsum(sizes, axis=0) - sizes,
        aligned_empty((index_count,), np.dtype(index_dtype)),
        np.empty(slot_count, np.int32),
        aligned_empty((slot_count,), np.dtype(np.uint8)) if format.shape.window else None,
    )
    launch(function, sections, *source, *streams, *shape)
    return streams


def _slice_lengths(format: Sell, source: Source) -> np.ndarray:
    """A format without panels may pad to the longest row that it is given, so it gets a section at a time."""
    cuts = [] if format.paneled else source.bounds[1:-1] * format.height
    return np.concatenate([format.slice_lengths(part) for part in np.split(source.lengths, cuts)])


def _grouped(arguments: tuple[Any, ...]) -> tuple[Source, Streams, tuple[Any, ...]]:
    middle = len(Source._fields)
    end = middle + len(Streams._fields)
    return Source(*arguments[:middle]), Streams(*arguments[middle:end]), arguments[end:]


def _entry_at(source: Source, place: Any) -> Any:
    return place if source.order is None else source.order[place]


def _pack_slices(k: PassBuilder, *arguments: Any) -> None:
    """Put entry `n` of each row in step `n` of its row block."""
    source, streams, (height,) = _grouped(arguments)
    first_column = k.let(source.first_columns[k.task])
    for block in k.range(source.bounds[k.task], source.bounds[k.task + 1]):
        first_step = k.let(streams.pointers[block])
        steps = k.let(streams.pointers[block + 1] - first_step)
        for row in k.range(0, height):
            start, length = (k.let(each[block * height + row]) for each in (source.starts, source.lengths))
            indices, entries = (
                each + (first_step * height + row) for each in (streams.indices, streams.entries)
            )
            for n in k.range(0, length):
                indices[n * height] = source.columns[start + n] - first_column
                entries[n * height] = _entry_at(source, start + n)
            for n in k.range(length, steps):
                indices[n * height], entries[n * height] = 0, -1


class _TileShape(NamedTuple):
    height: Any
    width: Any
    reach: Any  # the columns that one value can be at
    lanes: Any  # the values of one row in a step, or None for one, which spares a loop
    alignment: Any
    skew: Any
    mirrors: Any
    streams: Any
    line: Any  # the pointers of one stream
    row_counts: Any  # for each stream, how many rows its steps have
    rows: Any  # and a line of those rows
    stream_of: Any  # by the mask of the rows that have an entry, or None

    @classmethod
    def of(cls, format: Tiled, line: int, mirrors: bool) -> _TileShape:
        height, width, reach = format.height, format.tile_width, format.shape.window or 1
        rows = [list(dict.fromkeys(step.rows)) for step in format.steps]
        stream_of = format.stream_table
        sizes = (
            height,
            width,
            reach,
            width // reach if width > reach else None,
            format.alignment,
            format.skew,
        )
        tables = (
            np.array(list(map(len, rows))),
            np.array([each + [0] * (height - len(each)) for each in rows]),
        )
        return cls(*sizes, mirrors, len(rows), line, *tables, stream_of)


def _pack_tiles(k: PassBuilder, *arguments: Any) -> None:
    """Merge each row block's rows into tiles. Without arrays to fill, only count each stream's steps."""
    source, streams, shape = _grouped(arguments)
    merge = _Merge(k, source, streams, _TileShape(*shape))
    for block in k.range(source.bounds[k.task], source.bounds[k.task + 1]):
        merge.begin(block)
        with k.as_long_as(merge.least.value < _END):
            merge.take_tile(block)
        merge.end(block)


class _Merge:
    """Emits the merge of one row block's rows. Columns count from the section's first, less the skew."""

    def __init__(self, k: PassBuilder, source: Source, streams: Streams, shape: _TileShape) -> None:
        self._k, self._source, self._streams, self._shape = k, source, streams, shape
        self._fills = streams.entries is not None
        self._first_column = k.let(source.first_columns[k.task])
        # For each row: its next place, its end, the column there, and how many entries it has left over.
        self._heads, self._ends, self._columns, self._left_over = (k.local_array(MAX_SIDE) for _ in range(4))
        self._steps = k.local_array(MAX_SIDE)  # the next of each stream
        self.least = k.variable(_END)

    def begin(self, block: Any) -> None:
        k, source, shape = self._k, self._source, self._shape
        for row in k.range(0, shape.height):
            self._heads[row] = head = k.let(source.starts[block * shape.height + row])
            self._ends[row] = head + source.lengths[block * shape.height + row]
            self._columns[row], self._left_over[row] = self._column_at(row, head), 0
        for stream in k.range(0, shape.streams):
            self._steps[stream] = self._streams.pointers[stream * shape.line + block] if self._fills else 0
        self._find_least()

    def take_tile(self, block: Any) -> None:
        k, shape = self._k, self._shape
        start = k.variable(self.least.value)
        with k.when(shape.alignment > 1):
            start.set(start.value - start.value % shape.alignment)
        stream = self._stream_for(block, k.let(start.value))
        with k.when(stream > LEFT_OVER):
            self._add_step(stream, k.let(k.minimum(start.value, self._source.width - shape.width)))
        if shape.stream_of is None:
            with k.when(stream < LEFT_OVER):
                self._skip_square()
        else:
            with k.when(stream < 0):
                self._leave_over()
        self._find_least()

    def end(self, block: Any) -> None:
        k, shape, last = self._k, self._shape, self._shape.streams - 1
        if shape.stream_of is not None:
            longest = k.variable(0)
            for row in k.range(0, shape.height):
                longest.set(k.maximum(longest.value, self._left_over[row]))
            for row in k.range(0, shape.height if self._fills else 0):
                for n in k.range(self._left_over[row], longest.value):
                    self._put_left_over(row, n, 0, -1)
            self._steps[last] += longest.value
        for stream in k.range(0, 0 if self._fills else shape.streams):
            self._streams.pointers[stream * shape.line + block + 1] = self._steps[stream]

    def _column_at(self, row: Any, head: Any) -> Any:
        """Return the column at a row's place, with no branch, which would be hard to predict."""
        k, end = self._k, self._ends[row]
        column = self._source.columns[k.maximum(k.minimum(head, end - 1), 0)]
        return k.let(k.select(head < end, column - self._first_column - self._shape.skew * row, _END))

    def _find_least(self) -> None:
        self.least.set(_END)
        for row in self._k.range(0, self._shape.height):
            self.least.set(self._k.minimum(self.least.value, self._columns[row]))

    def _stream_for(self, block: Any, start: Any) -> Any:
        k, shape, stream = self._k, self._shape, self._k.variable(0)
        if shape.stream_of is not None:
            holders = k.variable(0)
            for row in k.range(0, shape.height):
                holders.set(holders.value | k.select(self._columns[row] > start, 0, 1) << row)
            room = k.minimum(start, self._source.width - 1 - start - shape.skew * (shape.height - 1))
            return k.let(k.select(room < 0, LEFT_OVER, shape.stream_of[holders.value]))
        with k.when(shape.mirrors > 0):
            diagonal, first = block * shape.height, self._source.bounds[k.task] * shape.height
            with k.when(k.minimum(start - first, self._square_stop() - 1 - k.maximum(start, diagonal)) >= 0):
                stream.set(
                    k.select(start < diagonal, shape.streams - 1, k.select(start > diagonal, LEFT_OUT, 0))
                )
        return k.let(stream.value)

    def _square_stop(self) -> Any:
        k, height = self._k, self._shape.height
        return k.minimum(self._source.bounds[k.task + 1], self._source.width // height) * height

    def _add_step(self, stream: Any, first_column: Any) -> None:
        k, shape, streams = self._k, self._shape, self._streams
        step, row_count = k.let(self._steps[stream]), k.let(shape.row_counts[stream])
        lanes = 1 if shape.lanes is None else shape.lanes
        self._steps[stream] = step + 1
        if self._fills:
            streams.indices[streams.bases[2 * stream] + step] = first_column
            first_slot = k.let(streams.bases[2 * stream + 1] + step * row_count * lanes)
        for n in k.range(0, row_count):
            row = k.let(shape.rows[stream * shape.height + n])
            head, column = k.variable(self._heads[row]), k.variable(self._columns[row])
            for lane in k.range(0, lanes):
                offset = k.let(column.value - first_column - lane)
                takes = k.let(k.select(k.is_within(offset, shape.reach), 1, 0))
                if self._fills:
                    slot = first_slot + n * lanes + lane
                    streams.entries[slot] = _entry_at(self._source, head.value * takes) | takes - 1
                    if streams.offsets is not None:
                        streams.offsets[slot] = offset * takes
                head.set(head.value + takes)
                column.set(self._column_at(row, head.value))
            self._heads[row], self._columns[row] = head.value, column.value

    def _skip_square(self) -> None:
        """Pass over the entries above the diagonal, for which their mirror images stand."""
        k, stop = self._k, self._k.let(self._square_stop())
        for row in k.range(0, self._shape.height):
            with k.as_long_as(self._columns[row] < stop):
                self._advance(row)

    def _leave_over(self) -> None:
        k = self._k
        for row in k.range(0, self._shape.height):
            with k.when(self._columns[row] <= self.least.value):
                if self._fills:
                    column = self.least.value + self._shape.skew * row
                    entry = _entry_at(self._source, self._heads[row])
                    self._put_left_over(row, self._left_over[row], column, entry)
                self._left_over[row] += 1
                self._advance(row)

    def _put_left_over(self, row: Any, number: Any, column: Any, entry: Any) -> None:
        streams, last = self._streams, self._shape.streams - 1
        place = self._k.let((self._steps[last] + number) * self._shape.height + row)
        streams.indices[streams.bases[2 * last] + place] = column
        streams.entries[streams.bases[2 * last + 1] + place] = entry

    def _advance(self, row: Any) -> None:
        self._heads[row] = head = self._k.let(self._heads[row] + 1)
        self._columns[row] = self._column_at(row, head)
