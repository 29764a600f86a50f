"""What follows from the knobs that a GPU config has so far."""

from __future__ import annotations

import math
from collections.abc import Mapping

from autosparse.backends.cuda.layout import rows_per_item
from autosparse.knobs import Value
from autosparse.matrix.integers import ceil_div
from autosparse.ops.formulas import Formula
from autosparse.ops.iteration import INNER, SUMMED
from autosparse.ops.terms import VALUE
from autosparse.schedule.partial_config import PartialConfig

WARP = 32  # lanes


def merges_pieces(formula: Formula) -> bool:
    return formula.combines or formula.normalizes_rows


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

    def with_knobs(self, knobs: Mapping[str, Value]) -> CudaPartialConfig:
        return CudaPartialConfig(self.workload, {**self.chosen, **knobs})

    @property
    def heads(self) -> int:
        return math.prod(self.iteration.extents[:SUMMED])

    @property
    def step_values(self) -> int:
        """The values that a lane reads in a step."""
        return 1 if self.format.is_sliced else max(step.values for step in self.format.steps)

    @property
    def step_columns(self) -> int:
        return 1 if self.format.is_sliced else max(len(set(step.columns)) for step in self.format.steps)

    @property
    def group_lanes(self) -> int:
        return self.chosen.get("feature_lanes", 1) * self.chosen.get("entry_lanes", WARP)

    @property
    def heads_in_warp(self) -> int:
        """The heads of one work item that lie side by side, and so share its loads of indices."""
        covered = self.chosen.get("feature_lanes", 1) * self.chosen.get("vectors", 1)
        if self.is_open or covered < self.loads(INNER):
            return 1
        return math.gcd(self.heads, WARP // self.group_lanes)

    @property
    def items_per_block(self) -> int:
        return self.chosen.get("warps", 4) * WARP // self.group_lanes // self.heads_in_warp

    @property
    def merges_pieces(self) -> bool:
        return merges_pieces(self.formula)

    @property
    def merges_in_block(self) -> bool:
        """Whether rows are cut into pieces that a block merges. Those of different partitions never meet."""
        return self.merges_pieces and self.chosen.get("longest", 0) > 0 and self.chosen["partitions"] == 1

    @property
    def accumulator_count(self) -> int:
        """The number of accumulators in each lane, which a piece of a row leaves for the merge."""
        sums = self.height * self.chosen.get("vectors", 1) * self.width(INNER)
        if not self.formula.normalizes_rows:
            return sums
        return 2 if self.formula.per_entry else 2 + sums  # the top score, and the sum of the weights

    @property
    def live_words(self) -> int:
        """Estimate the 32-bit registers for a lane's accumulators and for a batch's loads of features."""
        formula, chosen = self.formula, self.chosen
        loads = max(chosen["vectors"], ceil_div(self.loads(SUMMED), chosen["feature_lanes"]))
        lines = sum(
            self.height if formula.operands[name].index == "row" else chosen["unroll"] * self.step_columns
            for name in (formula.summed | formula.spread) - {VALUE.name}
        )
        accumulator_bits = 8 * self.signature.precision.accumulator.itemsize * self.accumulator_count
        return (lines * loads * chosen["load_bits"] + accumulator_bits) // 32
