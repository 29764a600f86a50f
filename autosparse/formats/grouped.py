"""Register tiling without fill: in a few rows, columns are grouped by which of the rows hold them.

Each subset of the rows has its own stream, so one load of the dense operand feeds all rows that
need it, and no zero is stored.
"""

from dataclasses import dataclass

import numpy as np

from autosparse.formats.tiles import Tiled
from autosparse.formats.walk import Walk
from autosparse.knobs import Knob
from autosparse.matrix.features import Features


@dataclass(frozen=True)
class Grouped(Tiled):
    group_rows: int

    name = "grouped"
    levels, axes = ("dense", "compressed", "compressed"), (0, 1, 0)
    knobs = (Knob("group_rows", range(2, 5), 3),)
    orders = ("natural", "neighbours", "communities")
    pads = False

    @property
    def stream_table(self) -> np.ndarray:
        return np.arange(-1, 2**self.group_rows - 1, dtype=np.int8)

    def walk(self, row_block: Walk) -> None:
        for subset in range(1, 2**self.group_rows):
            step = row_block.each_step()
            column = step.read_column()
            for row in range(self.group_rows):
                if subset >> row & 1:
                    step.read_value(row, column)

    def fill(self, features: Features, order: str) -> float:
        return 1.0

    def indices(self, features: Features, order: str) -> float:
        return features.fill(self.group_rows, 1) / self.group_rows

    def __str__(self) -> str:
        return f"columns grouped over {self.group_rows} rows"
