"""A GPU config in the making, and what follows from the knobs that it has so far."""

from __future__ import annotations

from autosparse.backends.cuda.layout import unit_height
from autosparse.ops.iteration import INNER, SUMMED
from autosparse.schedule.partial_config import PartialConfig

WARP = 32  # lanes


class CudaPartialConfig(PartialConfig):
    @property
    def height(self) -> int:
        return unit_height(self.format)

    @property
    def is_open(self) -> bool:
        """Whether the kernel is told its extents and strides as it is called."""
        return self.signature.symbolic or self.signature.transposed or self.formula.fills_cells

    def width(self, axis: int) -> int:
        """The elements in one load along an axis. They divide it, so every line starts aligned."""
        extent = self.iteration.extents[axis]
        values, operands, _, result = self.signature.precision
        most = (
            self.chosen.get("load_bits", 0) // 8 // max(values.itemsize, operands.itemsize, result.itemsize)
        )
        return 1 if self.is_open else max(1, min(most, extent & -extent))

    def loads(self, axis: int) -> int:
        return self.iteration.extents[axis] // self.width(axis)

    @property
    def most_loads(self) -> int:
        return max(self.loads(SUMMED), self.loads(INNER))
