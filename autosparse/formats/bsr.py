"""Block sparse rows: dense rectangles, with one index each."""

from dataclasses import dataclass, replace
from itertools import product

from autosparse.formats.base import Format
from autosparse.formats.tiles import Tiled
from autosparse.formats.walk import Walk
from autosparse.knobs import Knob, Value
from autosparse.matrix.features import Features
from autosparse.matrix.integers import ceil_div


@dataclass(frozen=True)
class Bsr(Tiled):
    block_rows: int
    block_cols: int

    name = "bsr"
    levels, axes = ("dense", "compressed", "dense", "dense"), (0, 1, 0, 1)
    knobs = (Knob("block_rows", range(1, 17), 2), Knob("block_cols", range(1, 17), 1))
    orders = ("natural", "neighbours", "communities")
    keeps_row_blocks = True

    @property
    def tile_width(self) -> int:
        return self.block_cols

    def walk(self, row_block: Walk) -> None:
        step = row_block.each_step()
        first_column = step.read_column()
        for row, column in product(range(self.block_rows), range(self.block_cols)):
            step.read_value(row, first_column + column)

    def within(self, columns: int) -> Format:
        return replace(self, block_cols=max(1, min(self.block_cols, columns)))

    def fill(self, features: Features, order: str) -> float:
        duplicates = 1 - features.fill(1, 1)  # each may take a block of its own
        return self.block_fill(features) + duplicates * self.block_rows * self.block_cols

    def block_fill(self, features: Features) -> float:
        return features.fill(self.block_rows, self.block_cols)

    @property
    def sampled_block(self) -> tuple[int, int] | None:
        return self.block_rows, self.block_cols

    @classmethod
    def own_values(cls, features: Features) -> dict[str, Value]:
        rows, cols = features.own_block
        return {"block_rows": rows, "block_cols": cols}

    @classmethod
    def suggest(cls, features: Features, *, lanes: int, vector_operand: bool) -> dict[str, Value]:
        def loads_per_entry(block: tuple[int, int]) -> float:
            rows, cols = block
            if vector_operand:  # an index, the operand, and the values in whole vectors
                return features.fill(*block) * (2 + 1.5 * ceil_div(rows * cols, lanes)) / (rows * cols)
            return features.fill(*block) * (1 + 2 / rows)

        if vector_operand:
            shapes = [*product((1, 2, 3, 4, 8), (1, 2, 4, 8)), features.own_block]
        else:
            shapes = [(rows, 1) for rows in (2, 3, 4, 6, min(features.own_block[0], 8))]
        rows, cols = min((shape for shape in shapes if shape != (1, 1)), key=loads_per_entry)
        return {"block_rows": rows, "block_cols": cols}

    def __str__(self) -> str:
        return f"BSR with {self.block_rows}x{self.block_cols} blocks"
