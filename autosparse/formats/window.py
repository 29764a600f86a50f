"""Sliced ELL whose steps each stay within a window of columns.

A step stores the window's first column, and a byte for each row's offset from it. If the window fits a few
vector registers, SpMV reads the dense vector with permutes in place of a load for each row.
"""

from dataclasses import dataclass, replace

from autosparse.formats.base import Format
from autosparse.formats.sell import SLICE_HEIGHT
from autosparse.formats.tiles import Tiled
from autosparse.formats.walk import Walk
from autosparse.knobs import Knob, Value
from autosparse.matrix.features import Features

# Fitted to the fill of pruned weights and finite elements, in windows of 16 and 32 columns.
_WAITING, _WIDENING = 0.9, 0.7


@dataclass(frozen=True)
class Window(Tiled):
    slice_height: int
    window: int

    name = "window"
    levels, axes = ("dense", "compressed", "dense", "singleton"), (0, 1, 0, 1)
    knobs = (SLICE_HEIGHT, Knob("window", range(1, 257), 32))
    orders = ("length", "natural")

    @property
    def tile_width(self) -> int:
        return self.window

    @property
    def alignment(self) -> int:
        """A wide window starts at a whole vector, since each load across two cache lines counts twice."""
        return self.slice_height if self.window >= 4 * self.slice_height else 1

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
