"""What a config asks of the packer and of the code generator."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from autosparse.device import Cpu
from autosparse.dtypes import arithmetic_dtype, name_of, numpy_dtype
from autosparse.formats import Format
from autosparse.formats.layout import Arrangement
from autosparse.frame import Frame
from autosparse.knobs import Config
from autosparse.ops.formulas import Formula, Scatter, Softmax
from autosparse.ops.terms import VALUE, Operand
from autosparse.schedule.cpu.draft import Draft
from autosparse.workload import Workload

# A kernel's `sizes` argument holds these, and then what its kind needs to know of the operands' shapes.
ROWS, COLUMNS, PANEL_COLUMNS, SHAPES = range(4)

_SCATTER_BYTES = 128 << 10  # of the result in one chunk, which is still in the cache when its entries come


@dataclass(frozen=True)
class Spec:
    """All that decides a kernel's code. It holds nothing of a matrix, so matrices share kernels."""

    text: str  # the operator's
    formula: Formula = field(compare=False, repr=False)
    operands: tuple[Operand, ...] = field(compare=False, repr=False)
    format: Format
    device: Cpu
    dtype: str  # of the operands
    result_dtype: str
    arithmetic: str
    index_dtype: str
    frame: Frame
    packs_values: bool
    is_product: bool
    vector_operand: bool
    transposed: bool
    lanes: int
    tile: int
    band: int  # the features that one task works on; 0 for all
    unroll: int
    maps_rows: bool
    maps_entries: bool
    panels: bool
    spare_rows: bool
    pack: bool
    prefetch: int
    stream: bool
    id_dtype: str | None = None  # of each entry's row, where the kernel reads those and no layout
    scratch_last: bool = False  # after the result, where Relax passes what it allocates

    @property
    def is_complex(self) -> bool:
        return self.dtype.startswith("complex")

    @property
    def itemsize(self) -> int:
        """Of a real number in an operand."""
        return numpy_dtype(self.dtype).itemsize // (1 + self.is_complex)

    @property
    def masks(self) -> bool:
        """Whether padding is told from entries. In a product it is zero, and need not be."""
        return self.format.pads and not self.is_product

    @property
    def packed_stride(self) -> int:
        """The elements from one row of the packed dense panel to the next: whole vectors."""
        return -(-(self.band or self.frame.size) // self.lanes) * self.lanes

    @property
    def lists_rows(self) -> bool:
        """Whether each row's entries are first listed, because the format keeps them apart."""
        return isinstance(self.formula, Softmax) and (self.format.pads or self.format.height > 1)

    @cached_property
    def arguments(self) -> dict[str, str]:
        """The dtype of each array that comes after the task and thread, and before the operands."""
        if self.id_dtype:
            return {"sizes": "int64", "ids": self.id_dtype, "indices": self.index_dtype}
        terms = self.formula.terms.values()
        arrays = {
            "sizes": ("int64", True),
            "chunks": ("int64", True),
            "bounds": ("int64", True),
            "sections": ("int64", True),
            "rows": ("int32", self.maps_rows),
            "pointers": ("int32", True),
            "indices": (self.index_dtype, True),
            "entries": ("int32", self.maps_entries),
            "indptr": ("int32", any("count" in term.operands for term in terms)),
            VALUE.name: (
                self.arithmetic if self.packs_values else self.dtype,
                VALUE.name in self.formula.operands,
            ),
            "packed": (self.arithmetic, self.pack or self.transposed),
            "staged": (self.arithmetic, self.transposed),
            "weights": (self.arithmetic, isinstance(self.formula, Softmax)),
            "listed": ("int32", self.lists_rows),
            "spare": (self.arithmetic, self.spare_rows),
        }
        return {name: dtype for name, (dtype, is_used) in arrays.items() if is_used}


@dataclass(frozen=True)
class Plan:
    config: Config
    arrangement: Arrangement
    spec: Spec
    may_realign: bool  # whether its one operand is read in whole vectors, straight from the caller's memory

    @classmethod
    def of(cls, workload: Workload, config: Config) -> Plan:
        draft, signature = Draft(workload, config), workload.signature
        formula, frame, (rows, cols) = draft.formula, draft.frame, workload.pattern.shape
        chunks = -(-config["threads"] * config["chunks"] // (1 if signature.symbolic else draft.bands))
        if isinstance(formula, Scatter):
            chunks = max(chunks, min(rows, rows * cols * draft.itemsize // _SCATTER_BYTES))
        arrangement = Arrangement(
            format=draft.format,
            chunks=chunks,
            split=config.get("split", "work"),
            order=config.get("order", "natural"),
            panel=draft.panel,
            index_dtype="uint16" if config.get("index_bits") == 16 else "int32",
        )
        if signature.transposed:
            frame = Frame((1, 1, draft.band), (), ())
        numbered = formula.per_entry or (draft.format.pads and not signature.is_product)
        numbered |= any(o.index == "entry" and o.name in frame.names for o in formula.operands.values())
        dtype, arithmetic = name_of(signature.dtype), name_of(arithmetic_dtype(signature.dtype))
        spec = Spec(
            text=workload.op.text,
            formula=formula,
            operands=workload.op.operands,
            format=draft.format,
            device=workload.cpu,
            dtype=dtype,
            result_dtype=arithmetic if draft.is_half and draft.accumulates else dtype,
            arithmetic=arithmetic,
            index_dtype=arrangement.index_dtype,
            frame=frame.symbolic() if signature.symbolic and not signature.transposed else frame,
            packs_values=signature.packs_values,
            is_product=signature.is_product,
            vector_operand=draft.vector_operand,
            transposed=signature.transposed,
            lanes=draft.lanes,
            tile=config.get("tile", 1),
            band=draft.band if draft.is_banded else 0,
            unroll=config.get("unroll", 1),
            maps_rows=arrangement.maps_rows,
            maps_entries=numbered and not (arrangement.keeps_places and workload.pattern.order is None),
            panels=draft.panel > 0,
            spare_rows=arrangement.split == "entries",
            pack=config.get("pack", False),
            prefetch=config.get("prefetch", 0),
            stream=config.get("stream", False),
        )
        in_vectors = frame.size * draft.itemsize % 32 == 0 and not draft.is_half
        return cls(config, arrangement, spec, draft.has_one_panel and in_vectors and not spec.pack)
