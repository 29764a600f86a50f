"""Register tiling without fill: in a few rows, columns are grouped by which of the rows hold them.

Each subset of the rows has its own stream, so one load of the dense operand feeds all rows that
need it, and no zero is stored.
"""

from dataclasses import dataclass

import numpy as np

from autosparse.formats.base import Format, Groups, Rows, Stream
from autosparse.formats.walk import Walk
from autosparse.knobs import Knob
from autosparse.matrix.features import Features


@dataclass(frozen=True)
class Grouped(Format):
    group_rows: int

    name = "grouped"
    levels, axes = ("dense", "compressed", "compressed"), (0, 1, 0)
    knobs = (Knob("group_rows", range(2, 5), 3),)
    orders = ("natural", "neighbours", "communities")
    pads = False

    def pack(self, rows: Rows) -> list[Stream]:
        columns = Groups.of(rows, self.group_rows, rows.columns)
        row_bit = 1 << rows.row_of_entry % self.group_rows
        holders = np.zeros(len(columns.key), np.int64)
        np.bitwise_or.at(holders, columns.of_entry, row_bit)
        lane = np.bitwise_count(holders[columns.of_entry] & (row_bit - 1))
        return [columns.stream(holders == subset, lane, subset.bit_count()) for subset in self._subsets()]

    def walk(self, row_block: Walk) -> None:
        for subset in self._subsets():
            step = row_block.each_step()
            column = step.read_column()
            for row in range(self.group_rows):
                if subset >> row & 1:
                    step.read_value(row, column)

    def _subsets(self) -> range:
        return range(1, 2**self.group_rows)

    def fill(self, features: Features, order: str) -> float:
        return 1.0

    def indices(self, features: Features, order: str) -> float:
        return features.fill(self.group_rows, 1) / self.group_rows

    def __str__(self) -> str:
        return f"columns grouped over {self.group_rows} rows"
