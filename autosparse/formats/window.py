"""Sliced ELL whose steps each stay within a window of columns.

A step stores the window's first column, and a byte for each row's offset from it. If the window fits two
vector registers, SpMV reads the dense vector with one permute in place of a load for each row.
"""

from dataclasses import dataclass, replace

import numpy as np

from autosparse.formats.base import Format, Rows, Stream
from autosparse.formats.sell import SLICE_HEIGHT
from autosparse.formats.walk import Walk
from autosparse.knobs import Knob, Value
from autosparse.matrix.features import Features

_END = np.iinfo(np.uint32).max  # follows each row's last column
# Fitted to the fill of pruned weights and finite elements, in windows of 16 and 32 columns.
_WAITING, _WIDENING = 0.9, 0.7
_STEPS_AT_ONCE = 16  # between looks for slices that have finished


@dataclass(frozen=True)
class Window(Format):
    slice_height: int
    window: int

    name = "window"
    levels, axes = ("dense", "compressed", "dense", "singleton"), (0, 1, 0, 1)
    knobs = (SLICE_HEIGHT, Knob("window", range(1, 257), 32))
    orders = ("length", "natural")

    def pack(self, rows: Rows) -> list[Stream]:
        height = self.slice_height
        step_in_slice = self._steps_of_entries(rows)
        last_steps = np.full(len(rows.lengths), -1)
        last_steps[rows.lengths > 0] = step_in_slice[np.cumsum(rows.lengths)[rows.lengths > 0] - 1]
        steps = last_steps.reshape(-1, height).max(axis=1) + 1
        slice_of_entry, lane = np.divmod(rows.row_of_entry, height)
        step = (np.cumsum(steps) - steps)[slice_of_entry] + step_in_slice
        # The last window slides left rather than hang over the matrix's edge.
        first_column = np.full(steps.sum(), rows.width - self.window, rows.columns.dtype)
        np.minimum.at(first_column, step, rows.columns)
        slots, offsets = step * height + lane, np.zeros(len(first_column) * height, np.uint8)
        offsets[slots] = rows.columns - first_column[step]
        return [Stream(steps, first_column, slots, offsets=offsets)]

    def _steps_of_entries(self, rows: Rows) -> np.ndarray:
        """Return each entry's step in its slice.

        A step's window starts at the least column that is left in the slice, and the step takes the next
        entry of each row that has one there. All slices advance together.
        """
        ends = np.cumsum(rows.lengths)
        columns = np.insert(rows.columns.astype(np.uint32), ends, _END)
        heads = (ends - rows.lengths + np.arange(len(ends))).reshape(-1, self.slice_height).T
        steps, done = np.empty(len(columns), np.int32), 0
        while (heads := heads.compress(columns[heads].min(axis=0) < _END, axis=1)).size:
            for step in range(done, done + _STEPS_AT_ONCE):
                steps[heads] = step  # an entry that has to wait is written again
                waiting = columns[heads]
                heads += waiting < np.minimum(waiting.min(axis=0), _END - self.window) + self.window
            done += _STEPS_AT_ONCE
        return steps[columns < _END]

    def walk(self, row_block: Walk) -> None:
        step = row_block.each_step()
        first_column = step.read_column()
        for row in range(self.slice_height):
            step.read_value(row, step.read_offset(first_column, self.window))

    def within(self, columns: int) -> Format:
        return replace(self, window=max(1, min(self.window, columns)))

    def fill(self, features: Features, order: str) -> float:
        """It has the padding of sliced ELL, and more where a slice's rows seldom meet in a window."""
        height = self.slice_height
        blocks = features.fill(height, 16) / 16  # slots for each entry, with a step for each block of columns
        if order == "length":  # the rows of a slice are then unrelated
            alone = features.fill(1, 16) / 16
            occupied = min(1.0, alone * features.row_mean * 16 / max(features.cols, 1))
            blocks = alone * sum((1 - occupied) ** row for row in range(height))
        else:  # a diagonal crosses two blocks, and takes one step
            blocks *= 1 - _WAITING * features.diagonal_share
        padding = features.padding(height, sorted_rows=order == "length")
        return min(padding + _WAITING * blocks * (16 / self.window) ** _WIDENING, padding * height)

    @classmethod
    def suggest(cls, features: Features, *, lanes: int, vector_operand: bool) -> dict[str, Value]:
        return {"slice_height": lanes, "window": lanes} if vector_operand else {"slice_height": 2}

    def __str__(self) -> str:
        return f"slices of {self.slice_height} rows in windows of {self.window} columns"
