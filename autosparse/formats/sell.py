"""Sliced ELL: a few rows side by side, padded to the longest of them."""

from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

import numpy as np

from autosparse.formats.base import Format, Rows, Stream
from autosparse.formats.walk import Walk
from autosparse.knobs import Knob, Value
from autosparse.matrix.features import Features
from autosparse.matrix.pattern import concatenated_ranges

SLICE_HEIGHT = Knob("slice_height", range(1, 17), 8)


@dataclass(frozen=True)
class Sell(Format):
    slice_height: int

    name = "sell"
    levels, axes = ("dense", "compressed", "dense", "singleton"), (0, 1, 0, 1)
    knobs = (SLICE_HEIGHT,)
    orders: ClassVar[tuple[str, ...]] = ("length", "natural")
    is_sliced = True

    def pack(self, rows: Rows) -> list[Stream]:
        height = self.slice_height
        steps = self.slice_lengths(rows.lengths)
        first_step = np.repeat(np.cumsum(steps) - steps, height)
        slots = concatenated_ranges(first_step, rows.lengths) * height + rows.row_of_entry % height
        indices = np.zeros(steps.sum() * height, np.int32)
        indices[slots] = rows.columns
        return [Stream(steps, indices, slots)]

    def slice_lengths(self, row_lengths: np.ndarray) -> np.ndarray:
        return reduce(np.maximum, row_lengths.reshape(-1, self.slice_height).T)  # faster than max(axis=1)

    def walk(self, row_block: Walk) -> None:
        step = row_block.each_step()
        for row in range(self.slice_height):
            step.read_value(row, step.read_column())

    def fill(self, features: Features, order: str) -> float:
        return features.padding(self.slice_height, sorted_rows=order == "length")

    @classmethod
    def suggest(cls, features: Features, *, lanes: int, vector_operand: bool) -> dict[str, Value]:
        return {"slice_height": 8 if vector_operand else 2}

    def __str__(self) -> str:
        return f"sliced ELL, {self.slice_height} rows high"
