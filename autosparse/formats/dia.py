"""Diagonal strips with a sliced ELL rest, for stencils and banded matrices.

A strip holds one entry for each row of a slice, in consecutive columns. It needs one index, and
reads a dense vector with one contiguous load.
"""

from dataclasses import dataclass

import numpy as np

from autosparse.formats.sell import SLICE_HEIGHT, Sell
from autosparse.formats.tiles import LEFT_OVER, Tiled
from autosparse.formats.walk import Walk
from autosparse.knobs import Value
from autosparse.matrix.features import Features


@dataclass(frozen=True)
class Dia(Tiled):
    slice_height: int

    name = "dia"
    levels, axes = ("dense", "compressed", "dense"), (0, 1, 0)
    knobs = (SLICE_HEIGHT,)
    paneled = False  # a panel skips its empty rows, which breaks the diagonals
    skew = 1

    @property
    def stream_table(self) -> np.ndarray:
        entries = np.bitwise_count(np.arange(2**self.slice_height, dtype=np.uint16))
        return np.where(4 * entries > self.slice_height, np.int8(0), np.int8(LEFT_OVER))

    def walk(self, row_block: Walk) -> None:
        step = row_block.each_step()
        first_column = step.read_column()
        for row in range(self.slice_height):
            step.read_value(row, first_column + row)
        Sell(self.slice_height).walk(row_block)

    def fill(self, features: Features, order: str) -> float:
        return features.padding(self.slice_height, sorted_rows=False) + 2 * (1 - features.diagonal_share)

    def indices(self, features: Features, order: str) -> float:
        share = features.diagonal_share
        return self.fill(features, order) * (share / self.slice_height + 1 - share)

    @classmethod
    def suggest(cls, features: Features, *, lanes: int, vector_operand: bool) -> dict[str, Value]:
        return {"slice_height": max(lanes, 8) if vector_operand else 2}

    def __str__(self) -> str:
        return f"diagonal strips of {self.slice_height} with a sliced ELL rest"
