"""What a GPU config asks of the packer and of the code generator."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autosparse.backends.cuda.layout import CudaLayoutOptions, has_single_entries, rows_per_item
from autosparse.backends.cuda.partial_config import WARP, CudaPartialConfig
from autosparse.backends.spec import KernelSpec
from autosparse.concurrency.lazy import cached_property
from autosparse.knobs import Config
from autosparse.ops.formulas import Formula, Shape
from autosparse.ops.iteration import INNER, RESULT, SUMMED, IterationSpace
from autosparse.ops.terms import VALUE
from autosparse.schedule.workload import Workload

SIZES = ("rows", "columns", "items", "merges", "shared_items")  # a kernel gets each as NAME_count
_ROOM_IN_64_REGISTERS = 48  # the others hold addresses and counters


class SourceSpec:
    """The description of one .cu file. Its repr spells out all that decides the source."""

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
    """A kernel of `SIZES`, any open extents and strides, `arrays`, the operands and the result."""

    arch: str
    summed_width: int  # the elements in a load
    inner_width: int
    feature_lanes: int
    entry_lanes: int
    vectors: int
    stage: bool
    warps: int
    lists_items: bool  # or else a work item's steps follow from the pointers
    heads_in_warp: int
    items_per_block: int
    resident_blocks: int  # on a multiprocessor, for the compiler to plan for; 0 leaves it the choice
    tile_major: bool  # whether one feature tile of all rows is done before the next
    accumulator_count: int  # in each lane
    merges_in_block: bool  # whether a block merges the pieces of a row that it holds
    merges: bool  # whether a second launch merges the pieces that lie in different blocks
    piece_length: int = 0  # if not 0, the kernel itself cuts longer rows, and no items are listed

    @property
    def is_open(self) -> bool:
        return self.iteration.extents[INNER] < 0

    @property
    def group_lanes(self) -> int:
        return self.feature_lanes * self.entry_lanes

    @property
    def height(self) -> int:
        return rows_per_item(self.format)

    @property
    def masks(self) -> bool:
        """Whether a step may hold padding. Elsewhere that follows an item's last step, and is never read."""
        return self.format.pads and not has_single_entries(self.format)

    def tiles(self, extents: Sequence[Any]) -> Any:
        """Return the number of feature tiles in one head. The extents are numbers or TVM expressions."""
        size = self.feature_lanes * self.vectors * self.inner_width
        return (extents[INNER] + size - 1) // size

    def groups_per_item(self, extents: Sequence[Any]) -> Any:
        return math.prod(extents[:SUMMED]) * self.tiles(extents)

    @cached_property
    def arrays(self) -> dict[str, str]:
        """The dtype of each array that the kernel takes beside its operands and result, by name."""
        tables = {
            "items": self.lists_items,
            "pointers": not self.lists_items,
            "merges": self.merges and self.lists_items,
            "entry_rows": self.piece_length > 0,
            "bases": len(self.format.steps) > 1,
            "indices": True,
            "masks": self.masks,
            "entries": self.maps_entries,
            "indptr": self.formula.reads_count,
        }
        arrays = {name: "int32" for name, is_used in tables.items() if is_used}
        if VALUE.name in self.formula.operands:
            arrays[VALUE.name] = self.values_dtype
        return arrays | ({"scratch": self.accumulator} if self.merges else {})


@dataclass(frozen=True)
class CudaPlan:
    layout_options: CudaLayoutOptions
    spec: CudaSpec
    config: Config

    @classmethod
    def of(
        cls, workload: Workload, config: Config, *, aligned: bool = True, packs_values: bool = True
    ) -> CudaPlan:
        """Plan a config. Arrays that are not `aligned` are read by elements."""
        formula = workload.op.formula
        partial_config = CudaPartialConfig(workload, config if aligned else config.replace(load_bits=0))
        features, entries = config.get("feature_lanes", 1), config.get("entry_lanes", WARP)
        layout_options = _layout_options(partial_config)
        packs_values &= workload.signature.packs_values
        is_permuted = not partial_config.format.is_plain or workload.pattern.order is not None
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
            maps_entries=is_permuted and reads_entry_numbers(formula, packs_values),
            lists_items=layout_options.lists_items,
            heads_in_warp=partial_config.heads_in_warp,
            resident_blocks=_resident_blocks(partial_config),
            tile_major=config.get("tile_major", False),
            items_per_block=partial_config.items_per_block,
            accumulator_count=partial_config.accumulator_count,
            merges_in_block=layout_options.block_items > 1,
            merges=layout_options.cuts and layout_options.spans_blocks and partial_config.merges_pieces,
        )
        return cls(layout_options, spec, config)


def _layout_options(partial_config: CudaPartialConfig) -> CudaLayoutOptions:
    chosen, in_block = partial_config.chosen, partial_config.merges_in_block
    return CudaLayoutOptions(
        format=partial_config.format,
        partitions=chosen.get("partitions", 1),
        longest=chosen.get("longest", 0),
        block_items=partial_config.items_per_block if in_block else 1,
        spans_blocks=not in_block or chosen.get("merge") == "launch",
        order=chosen.get("order", "natural"),
    )


def _resident_blocks(partial_config: CudaPartialConfig) -> int:
    """Return a number of blocks that leaves each lane 64 registers, where that is faster.

    Left alone, the compiler aims for 32, and so issues a batch's loads one after another. That suits a
    reduction on plain rows, but not one on staged rows or blocks, nor dot products on single entries.
    """
    chosen, formula = partial_config.chosen, partial_config.formula
    if "warps" not in chosen or formula.normalizes_rows:
        return 0
    has_blocks = partial_config.step_values > 1
    gains = chosen.get("stage") or (not has_blocks if formula.summed else has_blocks)
    return WARP // chosen["warps"] if gains and partial_config.live_words <= _ROOM_IN_64_REGISTERS else 0


def reads_entry_numbers(formula: Formula, packs_values: bool) -> bool:
    """Return whether a kernel reads or writes an array that is in the caller's order of entries."""
    by_entry = {name for name, operand in formula.operands.items() if operand.index == "entry"}
    if packs_values:
        by_entry.discard(VALUE.name)
    return formula.per_entry or bool(by_entry)


def iteration_of(workload: Workload, shapes: Mapping[str, Shape]) -> IterationSpace:
    """Return the iteration space for operands of these shapes. Leading features only change strides."""
    signature, formula, (rows, cols) = workload.signature, workload.op.formula, workload.pattern.shape
    if formula.fills_cells:  # its heads are the batch, and its inner stride that of a column
        [(name, shape)] = shapes.items()
        *batch, height, width = 1, 1, *shape
        row_stride, column_stride = (width if height > 1 else 0), (1 if width > 1 else 0)
        strides = (row_stride, height * width, 0, column_stride), (cols, rows * cols, 0, 1)
        return IterationSpace((math.prod(batch), 1, 1), (name, RESULT), strides)
    features = workload.op.features(workload.pattern.size, shapes)
    iteration = signature.iteration_at(signature.nominal | features)
    if not signature.transposed:
        return iteration
    feature_strides = [cols if operand.index == "column" else 0 for operand in workload.op.operands]
    all_strides = tuple((1, 0, 0, stride) for stride in (*feature_strides, rows))
    return IterationSpace((1, 1, iteration.size), iteration.names, all_strides)
