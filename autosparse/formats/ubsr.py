"""Unaligned block sparse rows, whose blocks start where the matrix's own do.

It suits a finite-element matrix whose nodes start at an offset, or in which some have lost unknowns.
"""

from dataclasses import dataclass

from autosparse.formats.bsr import Bsr
from autosparse.knobs import Value
from autosparse.matrix.features import Features


@dataclass(frozen=True)
class Ubsr(Bsr):
    name = "ubsr"
    paneled = False  # a panel skips its empty rows, which would shift the row blocks
    follows_row_groups = True

    @property
    def alignment(self) -> int:
        return 1

    def block_fill(self, features: Features) -> float:
        return features.unaligned_fill(self.block_rows, self.block_cols)

    @property
    def sampled_block(self) -> None:
        return None

    @classmethod
    def suggest(cls, features: Features, *, lanes: int, vector_operand: bool) -> dict[str, Value]:
        rows, cols = features.own_block
        return {"block_rows": rows, "block_cols": cols if vector_operand else 1}

    def __str__(self) -> str:
        return f"unaligned {super().__str__()}"
