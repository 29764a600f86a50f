"""Compressed sparse rows."""

from dataclasses import dataclass

import numpy as np

from autosparse.formats.base import Format, Rows, Stream
from autosparse.formats.walk import Walk
from autosparse.matrix.features import Features


@dataclass(frozen=True)
class Csr(Format):
    name = "csr"
    levels = ("dense", "compressed")
    orders = ("natural", "length", "neighbours", "communities")
    pads = False
    is_plain = True

    def pack(self, rows: Rows) -> list[Stream]:
        return [Stream(rows.lengths, rows.columns, np.arange(len(rows.columns)))]

    def walk(self, row_block: Walk) -> None:
        step = row_block.each_step()
        step.read_value(0, step.read_column())

    def fill(self, features: Features, order: str) -> float:
        return 1.0

    def __str__(self) -> str:
        return "CSR"
