"""A workload as the cost model sees it, and its measurements. Both can be read from the log."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from autosparse.concurrency.lazy import cached_property
from autosparse.dtypes import numpy_dtype
from autosparse.hardware.devices import Cpu
from autosparse.knobs import Config
from autosparse.matrix.features import Features
from autosparse.schedule.signature import NOMINAL_HEADS, NOMINAL_WIDTH
from autosparse.schedule.workload import Workload

Ratios = dict[Config, float | None]  # each config's time over the default's, or None if it failed

_SAME_LOOPS_AS = {"segment_mean": "segment_sum", "segment_sqrt_n": "segment_sum"}


@dataclass(frozen=True)
class Case:
    """A workload with its matrix reduced to features, so that nothing tells which matrix it is."""

    op: str
    params: Mapping[str, Any]
    width: int | None
    dtype: str
    device: str
    threads: int
    cpu: Cpu | None  # None for a GPU, or where the log does not have it
    features: Features

    @classmethod
    def of(cls, workload: Workload) -> Case:
        return cls(
            op=workload.op.name,
            params=workload.signature.params,
            width=workload.signature.width,
            dtype=workload.dtype.name,
            device=workload.device.name,
            threads=workload.threads,
            cpu=workload.device.profile,
            features=workload.features,
        )

    @cached_property
    def kind(self) -> str:
        """The name of the operator's loop nest, which several operators may share."""
        op = _SAME_LOOPS_AS.get(self.op, self.op)
        if self.size > 1:
            return op
        return "spmv" if op in ("spmv", "spmm", "linear") else f"{op} of single numbers"

    @cached_property
    def size(self) -> int:
        """The number of elements in a row of the widest operand."""
        shapes = [[self.width], *(shape for shape in self.params.values() if shape and type(shape) is list)]
        return max(math.prod(n or NOMINAL_HEADS for n in s[:-1]) * (s[-1] or NOMINAL_WIDTH) for s in shapes)

    @cached_property
    def itemsize(self) -> int:
        return numpy_dtype(self.dtype).itemsize

    @cached_property
    def position(self) -> tuple[float, ...]:
        """A point in feature space. Cases of one kind that are close in it tend to have the same winners."""
        f = self.features
        return (
            math.log2(self.size * self.itemsize),
            self.itemsize / 4,
            math.log2(self.cpu.vector_bits if self.cpu else 256),
            math.log2(self.threads) / 2,
            math.log2(f.nnz + 1) / 3,
            math.log2(f.cols + 1) / 2,
            math.log2(f.row_mean + 1) / 1.5,
            math.log2(f.padding(8, sorted_rows=False)),
            math.log2(f.fill(4, 1)) * 2,
            math.log2(f.fill(8, 8)) / 1.5,
            f.row_overlap * 2,
            f.diagonal_share * 2,
        )


@dataclass(frozen=True)
class History:
    """The trials and run-offs that the log holds for one workload."""

    case: Case
    ratios: Ratios
    runoffs: list[dict[Config, float]] = field(
        default_factory=list
    )  # oldest first, each from its winner down

    @property
    def winner(self) -> Config | None:
        """The winner of the latest run-off, or else the fastest trial."""
        if self.runoffs:
            return next(iter(self.runoffs[-1]))
        passed = {config: ratio for config, ratio in self.ratios.items() if ratio}
        return min(passed, key=passed.__getitem__, default=None)
