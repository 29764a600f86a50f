"""A layer's weight as its kernels read it.

The matrix is cut into tiles: a chunk of rows by a panel of columns, both at most 256, so that a byte names
either. In each tile the rows are sorted by length, and each 16 of them are a slice. A step of a slice holds a
32-bit word for each of its rows: four int8 values, two of bfloat16 or one of float32, which is what one lane
of a dot-product instruction takes. Zeros pad a slice to its first row's length.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from autosparse.backends.cpu.layers import arena
from autosparse.matrix.integers import ceil_div

SLICE = 16  # rows
WORD = 4  # bytes


@dataclass(frozen=True, eq=False)
class TiledMatrix:
    shape: tuple[int, int]
    height: int  # of a chunk
    panel: int
    blocks: bool  # whether each word's values are in adjacent columns, and so share one offset
    starts: np.ndarray  # the first step of each slice, and then the number of steps
    rows: np.ndarray  # the row at each place of each tile, counted from the chunk's first
    places: np.ndarray  # the inverse of `rows`
    lengths: np.ndarray  # the steps that the row at each place needs
    offsets: np.ndarray  # of each value or block, counted from the panel's first
    values: np.ndarray

    @classmethod
    def of(cls, dense: np.ndarray, height: int, panel: int, blocks: bool) -> TiledMatrix:
        """Pack the elements of a matrix that are not zero."""
        rows, columns = dense.shape
        chunks, panels = ceil_div(rows, height), ceil_div(columns, panel)
        padded = np.zeros((chunks * height, panels * panel), dense.dtype)
        padded[:rows, :columns] = dense
        tiled = padded.reshape(chunks, height, panels, panel).swapaxes(1, 2).reshape(-1)
        is_kept = tiled != 0
        if blocks:
            tiled, is_kept = tiled.view(np.uint32), is_kept.view(f"u{WORD // dense.itemsize}") != 0
        per_word, per_row = WORD // tiled.itemsize, panel * dense.itemsize // tiled.itemsize

        counts = np.count_nonzero(is_kept.reshape(-1, height, per_row), axis=2)
        order = np.argsort(-counts, kind="stable")
        places = np.argsort(order)
        lengths = ceil_div(np.take_along_axis(counts, order, 1), per_word)
        starts = np.append(0, np.cumsum(lengths[:, ::SLICE]))

        slices = places // SLICE + np.arange(len(places))[:, None] * (height // SLICE)
        first_slots = (starts[slices] * SLICE + places % SLICE) * per_word
        cells, counts = np.flatnonzero(is_kept), counts.reshape(-1)
        ranks = np.arange(len(cells)) - np.repeat(np.cumsum(counts) - counts, counts)
        slots = np.repeat(first_slots, counts) + ranks + ranks // per_word * (per_word * (SLICE - 1))
        size = int(starts[-1]) * SLICE * per_word
        return cls(
            (rows, columns),
            height,
            panel,
            blocks,
            _stored(starts, np.int32),
            _stored(order, np.uint8),
            _stored(places, np.uint8),
            _stored(lengths, np.uint16),
            _scattered(size, slots, (cells % per_row).astype(np.uint8)),
            _scattered(size, slots, tiled[cells]).view(dense.dtype),
        )

    @property
    def chunks(self) -> int:
        return ceil_div(self.shape[0], self.height)

    @property
    def panels(self) -> int:
        return ceil_div(self.shape[1], self.panel)

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        """The arrays, in the order of a kernel's arguments."""
        return self.starts, self.rows, self.places, self.lengths, self.offsets, self.values

    def to_dense(self) -> np.ndarray:
        values = self.values.view(np.uint32) if self.blocks else self.values
        per_word, slots = WORD // values.itemsize, np.flatnonzero(values)
        slices = np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))[slots // (SLICE * per_word)]
        places = slices * SLICE + slots // per_word % SLICE
        padded = np.zeros((self.chunks, self.height, self.panels, self.panel), self.values.dtype)
        chunk, panel = np.divmod(places // self.height, self.panels)
        padded.view(values.dtype)[chunk, self.rows[places], panel, self.offsets[slots]] = values[slots]
        return padded.reshape(self.chunks * self.height, -1)[: self.shape[0], : self.shape[1]]


def _stored(numbers: np.ndarray, dtype: type) -> np.ndarray:
    array = arena.zeros(numbers.size, np.dtype(dtype))
    array[:] = numbers.reshape(-1)
    return array


def _scattered(size: int, slots: np.ndarray, items: np.ndarray) -> np.ndarray:
    array = arena.zeros(size, items.dtype)
    array[slots] = items
    return array
