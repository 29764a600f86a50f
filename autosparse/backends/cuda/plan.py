"""What a GPU config asks of the packer and of the code generator."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from autosparse.backends.cuda.layout import CudaLayoutOptions, has_single_entries, unit_height
from autosparse.backends.cuda.partial_config import WARP, CudaPartialConfig
from autosparse.backends.spec import KernelSpec
from autosparse.knobs import Config
from autosparse.ops.formulas import Shape
from autosparse.ops.iteration import INNER, RESULT, SUMMED, IterationSpace
from autosparse.ops.terms import VALUE
from autosparse.schedule.workload import Workload

SIZES = ("rows", "columns", "units", "shares", "merges")  # a kernel's first arguments


class SourceSpec:
    """What decides a .cu file. Its repr says all of that."""

    arch: str

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:24]


@dataclass(frozen=True)
class PassSpec(SourceSpec):
    """A pass of a structural operator, for arguments of these kinds."""

    function: Callable[..., Any]
    kinds: tuple[str | None, ...]
    arch: str

    def __repr__(self) -> str:
        return f"{self.function.__module__} {self.function.__qualname__} {self.kinds} {self.arch}"


@dataclass(frozen=True, kw_only=True)
class CudaSpec(KernelSpec, SourceSpec):
    """A kernel, which takes `SIZES`, any open extents and strides, `arrays`, the operands and the result."""

    arch: str
    summed_width: int  # the elements in a load
    inner_width: int
    feature_lanes: int
    entry_lanes: int
    vectors: int
    stage: bool
    warps: int
    lists_units: bool  # or else a unit's steps follow from the pointers
    merges: bool  # the pieces of rows that were cut
    shares: bool  # whether each warp takes a run of units, and not just one for each group

    @property
    def is_open(self) -> bool:
        return self.iteration.extents[INNER] < 0

    @property
    def group_lanes(self) -> int:
        return self.feature_lanes * self.entry_lanes

    @property
    def height(self) -> int:
        return unit_height(self.format)

    @property
    def masks(self) -> bool:
        """Whether a step may hold padding. Elsewhere that follows a unit's last step, and is never read."""
        return self.format.pads and not has_single_entries(self.format)

    @property
    def totals(self) -> int:
        """The numbers that each feature lane of a piece leaves for the merge."""
        sums = self.height * self.vectors * self.inner_width
        return 2 + sums * (not self.formula.per_entry) if self.formula.normalizes_rows else sums

    def tiles(self, extents: Sequence[Any]) -> Any:
        """The groups that share one head of a unit. Extents are numbers here, or else a kernel's."""
        size = self.feature_lanes * self.vectors * self.inner_width
        return (extents[INNER] + size - 1) // size

    def parts(self, extents: Sequence[Any]) -> Any:
        """The groups that share a unit."""
        return math.prod(extents[:SUMMED]) * self.tiles(extents)

    @cached_property
    def arrays(self) -> dict[str, str]:
        """The dtype of each."""
        tables = {
            "units": self.lists_units,
            "pointers": not self.lists_units,
            "shares": self.shares,
            "merges": self.merges,
            "bases": len(self.format.steps) > 1,
            "indices": True,
            "masks": self.masks,
            "entries": self.maps_entries,
            "indptr": self.formula.reads_count,
        }
        arrays = {name: "int32" for name, is_used in tables.items() if is_used}
        if VALUE.name in self.formula.operands:
            arrays[VALUE.name] = self.values_dtype
        return arrays | ({"spare": self.accumulator} if self.merges else {})


@dataclass(frozen=True)
class CudaPlan:
    layout_options: CudaLayoutOptions
    spec: CudaSpec
    config: Config

    @classmethod
    def of(
        cls, workload: Workload, config: Config, *, aligned: bool = True, packs_values: bool = True
    ) -> CudaPlan:
        """Arrays that are not `aligned` are read by elements. Values on a GPU are read where they are."""
        partial_config, formula = (
            CudaPartialConfig(workload, config if aligned else config.replace(load_bits=0)),
            workload.op.formula,
        )
        features, entries = config.get("feature_lanes", 1), config.get("entry_lanes", WARP)
        longest, groups = config.get("longest", 0), WARP // (features * entries)
        layout_options = CudaLayoutOptions(
            format=partial_config.format,
            partitions=config.get("partitions", 1),
            longest=longest,
            order=config.get("order", "natural"),
            share=groups * (longest or 32 * entries) if config.get("split") == "entries" else 0,
        )
        packs_values &= workload.signature.packs_values
        by_entry = [name for name, operand in formula.operands.items() if operand.index == "entry"]
        numbered = formula.per_entry or by_entry not in ([], [VALUE.name] * packs_values)
        iteration = iteration_of(workload, workload.operand_shapes)
        spec = CudaSpec(
            **KernelSpec.shared_fields(partial_config),
            arch=workload.gpu.arch,
            iteration=iteration.symbolic() if partial_config.is_open else iteration,
            summed_width=partial_config.width(SUMMED),
            inner_width=partial_config.width(INNER),
            feature_lanes=features,
            entry_lanes=entries,
            vectors=config.get("vectors", 1),
            stage=config.get("stage", False),
            warps=config.get("warps", 4),
            packs_values=packs_values,
            maps_entries=numbered
            and (not partial_config.format.is_plain or workload.pattern.order is not None),
            lists_units=layout_options.lists_units,
            merges=layout_options.cuts and (formula.combines or formula.normalizes_rows),
            shares=layout_options.share > 0,
        )
        return cls(layout_options, spec, config)


def iteration_of(workload: Workload, shapes: Mapping[str, Shape]) -> IterationSpace:
    """For operands of these shapes. On a GPU, features that come first are only a matter of strides."""
    signature, formula, (rows, cols) = workload.signature, workload.op.formula, workload.pattern.shape
    if formula.fills_cells:  # its heads are the batch, and its inner stride that of a column
        [(name, (*batch, m, n))] = ((name, (1, 1, *shape)) for name, shape in shapes.items())
        strides = (n * (m > 1), m * n, 0, int(n > 1)), (cols, rows * cols, 0, 1)
        return IterationSpace((math.prod(batch), 1, 1), (name, RESULT), strides)
    features = workload.op.features(workload.pattern.size, shapes)
    iteration = signature.iteration_at(signature.nominal | features)
    if not signature.transposed:
        return iteration
    apart = [*(cols * (operand.index == "column") for operand in workload.op.operands), rows]
    return IterationSpace(
        (1, 1, iteration.size), iteration.names, tuple((1, 0, 0, stride) for stride in apart)
    )
