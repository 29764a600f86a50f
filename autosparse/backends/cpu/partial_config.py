"""A CPU config in the making, and what follows from the knobs that it has so far."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from autosparse.dtypes import HALVES, name_of
from autosparse.matrix.integers import ceil_div
from autosparse.ops.iteration import HEADS, INNER
from autosparse.schedule.partial_config import PartialConfig
from autosparse.schedule.workload import Workload

_MAX_PANELS = 4096
_FREE_SCRATCH_BYTES, _SCRATCH_FOR_EACH_BYTE_READ = 256 << 20, 4  # a call may take the larger


def copies_allowed(workload: Workload, panel_bytes: int) -> int:
    """Return how many threads may each keep a copy of a panel, so that scratch memory follows the work."""
    pattern, itemsize = workload.pattern, workload.dtype.itemsize
    read = pattern.nnz * (4 + itemsize) + pattern.shape[1] * workload.signature.iteration.size * itemsize
    return max(1, max(_FREE_SCRATCH_BYTES, _SCRATCH_FOR_EACH_BYTE_READ * read) // max(panel_bytes, 1))


def outgrows_l2(workload: Workload) -> bool:
    """Return whether the matrix, as CSR, is several times too large for the threads' L2 caches."""
    matrix_bytes = workload.pattern.nnz * (4 + workload.dtype.itemsize)
    return matrix_bytes > 4 * 1024 * min(workload.cpu.l2 * workload.threads, workload.cpu.l3 // 4)


def outgrows_l3(workload: Workload) -> bool:
    """Return whether the result is so large that little of it would stay in the caches for its reader."""
    return math.prod(workload.result_shape) * workload.dtype.itemsize >= workload.cpu.last_cache_bytes // 4


class CpuPartialConfig(PartialConfig):
    def __init__(self, workload: Workload, chosen: Mapping[str, Any]) -> None:
        super().__init__(workload, chosen)
        self.vector_operand = self.signature.vector_operand
        self.itemsize = self.signature.precision.accumulator.itemsize

    @property
    def has_tiles(self) -> bool:
        """Whether it sums each row's features in registers."""
        return self.formula.reduces_rows and not self.vector_operand

    @property
    def has_one_panel(self) -> bool:
        """Whether it reads just one dense matrix of known width by column, which can be cut and packed."""
        operands = self.workload.op.operands
        alone = len(self.signature.shapes) == 1 and operands and operands[0].index == "column"
        alone = alone and operands[0].name in self.formula.operands
        plain = self.formula.combines and not self.signature.symbolic and not self.signature.transposed
        return bool(alone and plain and self.has_tiles)

    @property
    def is_half(self) -> bool:
        precision = self.signature.precision
        return name_of(precision.operands) in HALVES or name_of(precision.result) in HALVES

    @property
    def accumulates(self) -> bool:
        """Whether partial results are kept in the output."""
        if self.formula.combines and not self.signature.transposed:
            return self.panel > 0 or not self.format.whole_rows
        return self.formula.fills_cells

    @property
    def lanes(self) -> int:
        least = 2 if self.signature.dtype.kind == "c" else 1
        return max(least, self.chosen.get("vector_bits", 0) // 8 // self.itemsize)

    @property
    def span(self) -> int:
        """The most features that one tile can cover."""
        inner, lanes = max(self.iteration.extents[INNER], 1), self.lanes
        heads = 1 if self.signature.symbolic else max(self.iteration.extents[HEADS], 1)
        if heads == 1 and not self.signature.transposed:
            return inner
        return heads * ceil_div(inner, lanes) * lanes

    @property
    def is_banded(self) -> bool:
        return self.signature.transposed or self.chosen.get("tile_tasks", False)

    @property
    def band(self) -> int:
        """The features that one task works on."""
        return self.chosen["tile"] if self.is_banded else max(self.iteration.size, 1)

    @property
    def bands(self) -> int:
        return max(1, ceil_div(self.iteration.size, self.band))

    @property
    def panel(self) -> int:
        """The columns in a panel, or 0 for no panels."""
        return self.panel_for(self.chosen.get("panel_kib", 0))

    def panel_for(self, kib: int) -> int:
        if not kib:
            return 0
        columns = self.workload.pattern.shape[1]
        most = max(kib * 1024 // (self.band * self.itemsize), 32, 2 * self.format.shape.window)
        panels = min(ceil_div(columns, most), _MAX_PANELS)
        return ceil_div(columns, panels) if panels > 1 else 0

    @property
    def panel_columns(self) -> int:
        return self.panel or self.workload.pattern.shape[1]

    @property
    def panel_bytes(self) -> int:
        """The bytes of the dense operand that a task reads while it stays in one panel."""
        return self.panel_columns * self.band * self.itemsize
