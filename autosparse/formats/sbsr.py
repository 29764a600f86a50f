"""Symmetric block sparse rows: square blocks, of which those below the diagonal also serve above it.

Such a block adds its transpose's product to earlier rows. It is stored once only if one thread has both
its rows and its columns, so threads never write to the same row.
"""

from dataclasses import dataclass, replace

from autosparse.formats.base import Format
from autosparse.formats.bsr import Bsr
from autosparse.formats.tiles import Tiled
from autosparse.formats.walk import Walk
from autosparse.knobs import Knob, Value
from autosparse.matrix.features import Features


@dataclass(frozen=True)
class Sbsr(Tiled):
    block_size: int

    name = "sbsr"
    levels, axes = Bsr.levels, Bsr.axes
    knobs = (Knob("block_size", range(1, 17), 3),)
    paneled = False

    @property
    def _blocks(self) -> Bsr:
        return Bsr(self.block_size, self.block_size)

    @property
    def tile_width(self) -> int:
        return self.block_size

    def walk(self, row_block: Walk) -> None:
        self._blocks.walk(row_block)
        self._blocks.walk(row_block)
        row_block.streams[-1].is_mirrored = True

    def within(self, columns: int) -> Format:
        return replace(self, block_size=max(1, min(self.block_size, columns)))

    def fill(self, features: Features, order: str) -> float:
        """This is the fill if no block is mirrored, which the features do not tell."""
        return self._blocks.fill(features, order)

    @property
    def sampled_block(self) -> tuple[int, int]:
        return self.block_size, self.block_size

    @classmethod
    def own_values(cls, features: Features) -> dict[str, Value]:
        return {"block_size": features.own_block[0]}

    @classmethod
    def suggest(cls, features: Features, *, lanes: int, vector_operand: bool) -> dict[str, Value]:
        return cls.own_values(features)

    def __str__(self) -> str:
        return f"symmetric {self._blocks}"
