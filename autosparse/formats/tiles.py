"""Formats that cover each row block with tiles, from left to right. A tile becomes one step."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar, NamedTuple

import numpy as np

from autosparse.formats.base import Format, Rows, Stream
from autosparse.formats.sell import Sell

LEFT_OVER, LEFT_OUT = -1, -2  # in place of a tile's stream

_END = 1 << 40  # follows each row's last column
_STEPS_AT_ONCE = 16  # between looks for row blocks that have finished


class _Tiles(NamedTuple):
    """Tiles in the order of their row blocks and columns. Entry `e` is in tile `of_entry[e]`."""

    row_block: np.ndarray
    start: np.ndarray
    of_entry: np.ndarray


class Tiled(Format):
    """A format that only says what its tiles are like, and is packed from that and from its `walk`.

    `pack` does so in NumPy. The CPU has a generated pass that gives the same streams.
    """

    skew: ClassVar[int] = 0  # the columns by which each row of a tile lies to the right of the one before

    @property
    def tile_width(self) -> int:
        return 1

    @property
    def alignment(self) -> int:
        """A tile starts at its row block's least column that is left, rounded down to a multiple of this."""
        return self.tile_width

    @property
    def stream_table(self) -> np.ndarray | None:
        """The stream of a tile one column wide, by the bit mask of the rows that have an entry in it.

        None puts all tiles in the first. The entries of those that are `LEFT_OVER`, or reach outside the
        matrix, go to the last stream as sliced ELL.
        """
        return None

    def pack(self, rows: Rows) -> list[Stream]:
        row = rows.row_of_entry % self.height
        columns = rows.columns - self.skew * row
        is_grid = self.alignment == self.tile_width and not self.shape.window
        tiles = self._aligned_tiles(rows, columns) if is_grid else self._greedy_tiles(rows, columns)
        chosen = self._streams_of_tiles(rows, tiles, row)
        # The last tile slides left rather than hang over the matrix's edge.
        first_column = np.minimum(tiles.start, rows.width - self.tile_width)
        offset, streams = columns - first_column[tiles.of_entry], []
        for number, step in enumerate(self.steps):
            own = chosen == number
            entries = own[tiles.of_entry]
            first_lanes = np.array([step.rows.index(n) if n in step.rows else 0 for n in range(self.height)])
            slots = (np.cumsum(own) - 1)[tiles.of_entry[entries]] * step.values + first_lanes[row[entries]]
            steps = np.bincount(tiles.row_block[own], minlength=len(rows.lengths) // self.height)
            if step.window:
                offsets = np.zeros(steps.sum() * step.values, np.uint8)
                offsets[slots] = offset[entries]
                streams.append(Stream(steps, first_column[own], slots, entries, offsets=offsets))
            else:
                streams.append(Stream(steps, first_column[own], slots + offset[entries], entries))
        if (others := (chosen == LEFT_OVER)[tiles.of_entry]).any():
            streams[-1] = replace(Sell(self.height).pack(rows.only(others))[0], entries=others)
        return streams

    def _aligned_tiles(self, rows: Rows, columns: np.ndarray) -> _Tiles:
        """Sort the entries by tile. From a duplicate on, a row goes to another copy of the tile."""
        bias = self.skew * self.height  # keeps the keys from being negative
        keys = rows.row_of_entry // self.height << 32 | columns // self.tile_width * self.tile_width + bias
        same_row = np.diff(rows.row_of_entry, prepend=-1) == 0
        again = same_row & (np.diff(columns, prepend=0) == 0)
        copies = None
        if again.any():
            copies, opens = np.cumsum(again), ~same_row | (np.diff(keys, prepend=0) != 0)
            copies -= np.maximum.accumulate(np.where(opens, copies, 0))
        order = np.argsort(keys, kind="stable") if copies is None else np.lexsort((copies, keys))
        keys = keys[order]
        opens = np.diff(keys, prepend=-1) != 0
        if copies is not None:
            opens |= np.diff(copies[order], prepend=0) != 0
        of_entry = np.empty_like(order)
        of_entry[order] = np.cumsum(opens) - 1
        return _Tiles(keys[opens] >> 32, (keys[opens] & 0xFFFFFFFF) - bias, of_entry)

    def _greedy_tiles(self, rows: Rows, columns: np.ndarray) -> _Tiles:
        """Advance all row blocks together, a tile at a time."""
        ends, reach = np.cumsum(rows.lengths), self.shape.window or 1  # the columns that one value can be at
        padded = np.insert(columns, ends, _END)
        heads = (ends - rows.lengths + np.arange(len(ends))).reshape(-1, self.height).T
        numbers, done = np.empty(len(padded), np.int32), 0
        while (heads := heads.compress(padded[heads].min(axis=0) < _END, axis=1)).size:
            for number in range(done, done + _STEPS_AT_ONCE):
                least = padded[heads].min(axis=0)
                first_column = np.minimum(least - least % self.alignment, rows.width - self.tile_width)
                for lane in range(0, self.tile_width, reach):
                    numbers[heads] = number  # an entry that has to wait is written again
                    heads += (padded[heads] - first_column - lane).view(np.uint64) < reach
            done += _STEPS_AT_ONCE
        numbers, row_block = numbers[padded < _END], rows.row_of_entry // self.height
        counts = np.zeros(len(ends) // self.height, np.int32)
        np.maximum.at(counts, row_block, numbers + 1)
        of_entry = (np.cumsum(counts) - counts)[row_block] + numbers
        start = np.full(counts.sum(), _END)
        np.minimum.at(start, of_entry, columns)
        return _Tiles(np.repeat(np.arange(len(counts)), counts), start - start % self.alignment, of_entry)

    def _streams_of_tiles(self, rows: Rows, tiles: _Tiles, row: np.ndarray) -> np.ndarray:
        holders = np.zeros(len(tiles.start), np.int64)
        if (table := self.stream_table) is not None:
            np.bitwise_or.at(holders, tiles.of_entry, 1 << row)
            inside = (tiles.start >= 0) & (tiles.start + self.skew * (self.height - 1) < rows.width)
            return np.where(inside, table[holders], LEFT_OVER)
        if not (square := rows.symmetric_square):
            return holders
        diagonal = square.start + tiles.row_block * self.height
        inside = (tiles.start >= square.start) & (np.maximum(tiles.start, diagonal) < square.stop)
        mirrored = len(self.steps) - 1
        return np.select(
            [~inside | (tiles.start == diagonal), tiles.start < diagonal], [0, mirrored], LEFT_OUT
        )
