"""What a config asks of the packer and of the code generator."""

from __future__ import annotations

from dataclasses import dataclass

from autosparse.device import Cpu
from autosparse.formats import Format
from autosparse.formats.layout import Arrangement
from autosparse.knobs import Config
from autosparse.ops import Operator
from autosparse.schedule.knobs import Draft
from autosparse.workload import Workload

_REALIGN_FROM_READS, _REALIGN_UP_TO_BYTES = 20, 16 << 20


@dataclass(frozen=True)
class Spec:
    """All that decides a kernel's code. It holds nothing of a matrix, so matrices share kernels."""

    op: Operator
    format: Format
    device: Cpu
    dtype: str
    index_dtype: str
    feature_shape: tuple[int, ...]
    lanes: int
    tile: int
    band: int
    unroll: int
    maps_rows: bool
    panels: bool
    spare_rows: bool
    pack: bool
    prefetch: int
    stream: bool

    @property
    def width(self) -> int:
        return self.feature_shape[0] if self.feature_shape else 1

    @property
    def packed_stride(self) -> int:
        """The elements from one row of the packed dense panel to the next: whole vectors."""
        return -(-self.band // self.lanes) * self.lanes


@dataclass(frozen=True)
class Plan:
    workload: Workload
    config: Config
    arrangement: Arrangement
    spec: Spec
    bands: int
    panel_columns: int

    @property
    def realigns(self) -> bool:
        """Whether a dense operand that is off the cache lines is read often enough to repay a copy."""
        (_, columns), nnz = self.workload.pattern.shape, self.workload.pattern.nnz
        row_bytes = self.workload.width * self.workload.dtype.itemsize
        reads_per_row = nnz / self.spec.format.height / max(columns, 1)
        worthwhile = reads_per_row >= _REALIGN_FROM_READS and columns * row_bytes <= _REALIGN_UP_TO_BYTES
        return worthwhile and row_bytes % 32 == 0 and not self.spec.pack

    @classmethod
    def of(cls, workload: Workload, config: Config) -> Plan:
        draft = Draft(workload, config)
        arrangement = Arrangement(
            format=draft.format,
            chunks=-(-config["threads"] * config["chunks"] // draft.bands),
            split=config.get("split", "work"),
            order=config["order"],
            panel=draft.panel,
            index_dtype="uint16" if config["index_bits"] == 16 else "int32",
        )
        spec = Spec(
            op=workload.op,
            format=draft.format,
            device=workload.device,
            dtype=workload.dtype.name,
            index_dtype=arrangement.index_dtype,
            feature_shape=workload.feature_shape,
            lanes=draft.lanes,
            tile=config.get("tile", 1),
            band=draft.band,
            unroll=config["unroll"],
            maps_rows=arrangement.maps_rows,
            panels=draft.panel > 0,
            spare_rows=arrangement.split == "entries",
            pack=config.get("pack", False),
            prefetch=config.get("prefetch", 0),
            stream=config.get("stream", False),
        )
        return cls(workload, config, arrangement, spec, draft.bands, draft.panel_columns)
