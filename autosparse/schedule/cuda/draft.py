"""A GPU config in the making, and what follows from the knobs that it has so far."""

from __future__ import annotations

from autosparse.formats.pieces import unit_height
from autosparse.frame import INNER, SUMMED
from autosparse.ops.formulas import Scatter
from autosparse.schedule.draft import BaseDraft

WARP = 32  # lanes


class Draft(BaseDraft):
    @property
    def height(self) -> int:
        return unit_height(self.format)

    @property
    def is_open(self) -> bool:
        """Whether the kernel is told its extents and strides as it is called."""
        return self.signature.symbolic or self.signature.transposed or self.is_a(Scatter)

    def width(self, axis: int) -> int:
        """The elements in one load along an axis. They divide it, so every line starts aligned."""
        extent = self.frame.extents[axis]
        most = self.chosen.get("load_bits", 0) // 8 // self.signature.dtype.itemsize
        return 1 if self.is_open else max(1, min(most, extent & -extent))

    def loads(self, axis: int) -> int:
        return self.frame.extents[axis] // self.width(axis)

    @property
    def most_loads(self) -> int:
        return max(self.loads(SUMMED), self.loads(INNER))
