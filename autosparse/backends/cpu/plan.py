"""What a config asks of the packer and of the code generator."""

from __future__ import annotations

from dataclasses import dataclass

from autosparse.backends.cpu.layout import CpuLayoutOptions
from autosparse.backends.cpu.partial_config import CpuPartialConfig
from autosparse.backends.spec import KernelSpec
from autosparse.concurrency.lazy import cached_property
from autosparse.formats import Format
from autosparse.hardware.devices import Cpu
from autosparse.knobs import Config
from autosparse.matrix.codings import CODINGS
from autosparse.matrix.integers import ceil_div
from autosparse.matrix.scales import SCALED
from autosparse.ops.iteration import HEADS, IterationSpace
from autosparse.ops.terms import VALUE
from autosparse.runtime.arrays import CACHE_LINE
from autosparse.schedule.workload import Workload

# A kernel's `sizes` argument holds these, and then what its kind needs to know of the operands' shapes.
ROWS, COLUMNS, PANEL_COLUMNS, SHAPES = range(4)

# Elements between two chunks' parts of a row buffer: room to align each, to overrun it by a vector, and to
# keep threads off each other's cache lines.
ROW_BUFFER_GAP = 96

_SCATTER_BYTES = 128 << 10  # of the result in one chunk, which is still in the cache when its entries come
_EVEN_ROWS = 4  # the longest row over the mean, up to which sorting only a few together adds little padding


@dataclass(frozen=True, kw_only=True)
class CpuSpec(KernelSpec):
    """A CPU kernel, which takes its task and thread, `arguments`, the operands and the result."""

    device: Cpu
    index_dtype: str
    pointer_dtype: str = "int32"
    trusts_pointers: bool = True  # or else a row whose pointers decrease is empty, as in SciPy
    has_zero: bool
    vector_operand: bool
    transposed: bool
    lanes: int
    tile: int
    band: int  # the features that one task works on; 0 for all
    maps_rows: bool
    panels: bool
    spare_rows: bool
    pack: bool
    prefetch: int
    prefetch_matrix: bool
    prefetch_vectors: bool
    mirrors: bool  # whether mirrored steps may occur, and are applied twice
    coding: str | None  # of the values, where they have its trait
    stream: bool
    id_dtype: str | None = None  # of each entry's row, where the kernel reads those and no layout
    scratch_last: bool = False  # after the result, where Relax passes what it allocates

    @property
    def masks(self) -> bool:
        """Whether padding is told from entries. It need not be where it holds the semiring's zero."""
        return self.format.pads and not self.has_zero

    @property
    def packed_stride(self) -> int:
        """The elements from one row of the packed dense panel to the next: whole vectors."""
        return ceil_div(self.band or self.iteration.size, self.lanes) * self.lanes

    @property
    def lists_rows(self) -> bool:
        """Whether each row's entries are first listed, because the format keeps them apart."""
        one_entry_a_step = self.format.height == sum(step.values for step in self.format.steps) == 1
        return self.formula.normalizes_rows and (self.format.pads or not one_entry_a_step)

    @property
    def heads_per_vector(self) -> int:
        """How many heads can share a vector: a power of two that divides their number."""
        heads = self.iteration.extents[HEADS]  # negative if symbolic
        return min(self.lanes, heads & -heads) if heads > 0 else 1

    @property
    def row_buffers(self) -> dict[str, int]:
        """The scratch arrays that hold one row of each chunk, with their elements for each entry."""
        if not self.formula.normalizes_rows:
            return {}
        weights = {"weights": self.heads_per_vector}
        return weights | {"listed": 2} if self.lists_rows else weights

    @cached_property
    def arguments(self) -> dict[str, str]:
        """The dtype of each array that comes after the task and thread, and before the operands."""
        if self.id_dtype:
            return {"sizes": "int64", "ids": self.id_dtype, "indices": self.index_dtype}
        code_dtype = self.coding and CODINGS[self.coding].dtype
        arrays = {
            "sizes": ("int64", True),
            "chunks": ("int64", True),
            "bounds": ("int64", True),
            "sections": ("int64", True),
            "rows": ("int32", self.maps_rows),
            "pointers": (self.pointer_dtype, True),
            "indices": (self.index_dtype, True),
            "offsets": ("uint8", self.format.window > 0),
            "entries": ("int32", self.maps_entries),
            "indptr": ("int32", self.formula.reads_count),
            "row_buffer_starts": ("int32", self.formula.normalizes_rows),
            "packed": (self.accumulator, self.pack or self.transposed),
            "staged": (self.accumulator, self.transposed),
            "weights": (self.accumulator, self.formula.normalizes_rows),
            "listed": ("int32", self.lists_rows),
            "mirror_offset": ("int64", self.mirrors),
            "is_coded": ("int64", bool(self.coding)),
            "table": (self.values_dtype, bool(self.coding)),
            "codes": (code_dtype or "", bool(code_dtype)),
            VALUE.name: (self.values_dtype, VALUE.name in self.formula.operands),
            "spare": (self.accumulator, self.spare_rows),
        }
        return {name: dtype for name, (dtype, is_used) in arrays.items() if is_used}


@dataclass(frozen=True)
class CpuPlan:
    config: Config
    layout_options: CpuLayoutOptions
    spec: CpuSpec
    may_realign: bool  # whether its one operand is read in whole vectors, straight from the caller's memory

    @classmethod
    def of(cls, workload: Workload, config: Config) -> CpuPlan:
        partial_config, signature = CpuPartialConfig(workload, config), workload.signature
        formula, iteration = partial_config.formula, partial_config.iteration
        rows, cols = workload.pattern.shape
        bands = 1 if signature.symbolic else partial_config.bands
        chunks = ceil_div(config["threads"] * config["chunks"], bands)
        if formula.fills_cells:
            chunks = max(chunks, min(rows, rows * cols * partial_config.itemsize // _SCATTER_BYTES))
        prefetch_vectors = bool(config.get("prefetch_matrix")) and _vectors_come_from_afar(partial_config)
        is_even = prefetch_vectors and workload.pattern.longest_row <= _EVEN_ROWS * workload.pattern.row_mean
        layout_options = CpuLayoutOptions(
            format=partial_config.format,
            chunks=chunks,
            split=config.get("split", "work"),
            order=config.get("order", "natural"),
            panel=partial_config.panel,
            index_dtype="uint16" if config.get("index_bits") == 16 else "int32",
            sorts_nearby=is_even,
            limits_rows=signature.transposed,
            mirrors=partial_config.format.shape.can_mirror
            and workload.can_use_traits
            and signature.vector_operand
            and not formula.finishes,
        )
        if signature.transposed:
            iteration = IterationSpace((1, 1, partial_config.band), (), ())
        numbered = formula.per_entry or (partial_config.format.pads and not signature.has_zero)
        numbered |= any(o.index == "entry" and o.name in iteration.names for o in formula.operands.values())
        shared = KernelSpec.shared_fields(partial_config)
        if signature.packs_values and signature.dtype.kind != "c":  # they are widened as they are packed
            shared["values_dtype"] = shared["accumulator"]
        if partial_config.is_half and partial_config.accumulates:  # the caller rounds the result
            shared["result_dtype"] = shared["accumulator"]
        spec = CpuSpec(
            **shared,
            device=workload.cpu,
            index_dtype=layout_options.index_dtype,
            iteration=iteration.symbolic() if signature.symbolic and not signature.transposed else iteration,
            packs_values=signature.packs_values,
            has_zero=signature.has_zero,
            vector_operand=partial_config.vector_operand,
            transposed=signature.transposed,
            lanes=partial_config.lanes,
            tile=config.get("tile", 1),
            band=partial_config.band if partial_config.is_banded else 0,
            maps_rows=layout_options.maps_rows,
            maps_entries=numbered and not (layout_options.keeps_places and workload.pattern.order is None),
            panels=partial_config.panel > 0,
            spare_rows=layout_options.split == "entries",
            pack=config.get("pack", False),
            prefetch=config.get("prefetch", 0),
            coding=_coding(config, partial_config.format),
            mirrors=layout_options.mirrors,
            prefetch_matrix=config.get("prefetch_matrix", False),
            prefetch_vectors=prefetch_vectors,
            stream=config.get("stream", False),
        )
        in_vectors = iteration.size * partial_config.itemsize % 32 == 0 and not partial_config.is_half
        may_realign = partial_config.has_one_panel and in_vectors and not spec.pack
        return cls(config, layout_options, spec, may_realign)


def _vectors_come_from_afar(config: CpuPartialConfig) -> bool:
    """Return whether SpMV's vectors outgrow the L2 caches, and its row blocks are tall."""
    workload = config.workload
    is_large = workload.pattern.shape[0] * config.itemsize > 1024 * workload.cpu.l2 * config.chosen["threads"]
    return is_large and config.format.height * config.itemsize >= CACHE_LINE // 2 and not config.panel


def _coding(config: Config, format: Format) -> str | None:
    coding = config.get("coding", "plain")
    if coding in ("equal", SCALED):  # scales are applied around a kernel that has only ones
        return "int8" if format.pads else "equal"  # padding needs a code for zero
    return None if coding == "plain" else coding
