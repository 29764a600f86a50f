"""What follows from the knobs that a GPU config has so far."""

from __future__ import annotations

from autosparse.backends.cuda.layout import rows_per_item
from autosparse.ops.iteration import INNER, SUMMED
from autosparse.schedule.partial_config import PartialConfig

WARP = 32  # lanes


class CudaPartialConfig(PartialConfig):
    @property
    def height(self) -> int:
        return rows_per_item(self.format)

    @property
    def is_open(self) -> bool:
        """Whether the kernel is told its extents and strides as it is called."""
        return self.signature.symbolic or self.signature.transposed or self.formula.fills_cells

    def width(self, axis: int) -> int:
        """Return the elements in one load along an axis. They divide it, so every line starts aligned."""
        extent = self.iteration.extents[axis]
        values, operands, _, result = self.signature.precision
        itemsize = max(values.itemsize, operands.itemsize, result.itemsize)
        widest = self.chosen.get("load_bits", 0) // (8 * itemsize)
        largest_power_of_two_factor = extent & -extent
        return 1 if self.is_open else max(1, min(widest, largest_power_of_two_factor))

    def loads(self, axis: int) -> int:
        return self.iteration.extents[axis] // self.width(axis)

    @property
    def most_loads(self) -> int:
        return max(self.loads(SUMMED), self.loads(INNER))
