"""A problem to find a kernel for: everything that a record in the log is keyed by."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from autosparse.concurrency.lazy import cached_property
from autosparse.dtypes import Precision
from autosparse.errors import InputError
from autosparse.hardware.devices import Cpu, Device, Gpu, device_for
from autosparse.matrix.codings import CODINGS, narrowest_coding
from autosparse.matrix.features import Features
from autosparse.matrix.pattern import Pattern
from autosparse.matrix.scales import SCALED, find_scales
from autosparse.matrix.symmetry import looks_symmetric
from autosparse.ops import Operator
from autosparse.ops.formulas import Shape
from autosparse.schedule.signature import Signature, precision_for

_SYMMETRY_PAYS_FROM = 1 << 19  # entries. Fewer come from a cache, faster than their transposes are applied


@dataclass(frozen=True)
class Workload:
    """A signature on one pattern, with the device and the number of threads allowed."""

    signature: Signature
    pattern: Pattern
    device: Device
    threads: int  # allowed; a config may use fewer
    follows_limits: bool = field(default=False, compare=False)  # whether calls keep to `current_limit`
    coding: str | None = None  # the narrowest that holds the user's values, where kernels can use one
    is_symmetric: bool = False  # whether they look symmetric, where kernels can use that
    other: Pattern | None = None  # of the operator's second matrix, if it has one

    def __post_init__(self) -> None:
        if self.op.formula.is_routine and not self.device.runs_routines:
            raise InputError(f"{self.op.label} runs only on the CPU, and not on {self.device.name}")

    @classmethod
    def of(
        cls,
        signature: Signature,
        pattern: Pattern,
        target: str | Device = "cpu",
        threads: int | None = None,
        other: Pattern | None = None,
    ) -> Workload:
        """Check a user's arguments and fill in the machine's."""
        if signature.op.name != "reshape":
            pattern.require_matrix(signature.op.label)
        device = target if isinstance(target, Device) else device_for(target)
        device.require_dtype(signature.dtype)
        return cls(signature, pattern, device, device.thread_limit(threads), threads is None, other=other)

    @classmethod
    def of_segments(
        cls, op: Operator, features: Shape, data: np.dtype, target: str | Device, threads: int | None = None
    ) -> Workload:
        """Return the workload of a segment function. It has no matrix: the indices come with each call."""
        precision = precision_for(op.formula.result_dtype(None, [data]))
        signature = Signature.of(op, {"data": features}, (), precision)
        return cls.of(signature, Pattern.from_coo([], [], (0, 0)), target, threads)

    @property
    def can_use_traits(self) -> bool:
        """Whether a kernel can gain from traits of the values, which then belong to the log's key."""
        is_product = self.signature.is_product and (self.signature.vector_operand or self.op.name == "spmm")
        return is_product and self.device.codes_values and self.dtype.char in "fd"

    def with_traits_of(self, values: np.ndarray | None) -> Workload:
        """Return the workload for values like these. None stands for all ones."""
        if not self.can_use_traits or not self.pattern.nnz:
            return self
        if values is None:
            return replace(self, coding="equal")
        if not self.signature.vector_operand:  # where decoding a value costs as much as loading one
            return replace(self, coding="equal") if CODINGS["equal"].encode(values) else self
        coding = narrowest_coding(values := values.astype(self.dtype, copy=False))
        if (
            coding not in ("equal", "int8", "table")
            and self._repays_scales
            and find_scales(self.pattern, values)
        ):
            coding = SCALED
        is_large = coding not in ("equal", SCALED) and self.pattern.nnz >= _SYMMETRY_PAYS_FROM
        return replace(self, coding=coding, is_symmetric=is_large and looks_symmetric(self.pattern, values))

    @property
    def _repays_scales(self) -> bool:
        """Whether there are clearly fewer scales than values."""
        return self.pattern.nnz >= 2 * sum(self.pattern.shape)

    @property
    def traits(self) -> str:
        """The traits of the values, as the log's key names them."""
        return ", ".join(filter(None, [self.coding, "symmetric" if self.is_symmetric else None]))

    @property
    def second_pattern(self) -> Pattern:
        return self.other or self.pattern

    @property
    def cpu(self) -> Cpu:
        return cast(Cpu, self.device)

    @property
    def gpu(self) -> Gpu:
        return cast(Gpu, self.device)

    @property
    def op(self) -> Operator:
        return self.signature.op

    @property
    def dtype(self) -> np.dtype:
        return self.signature.dtype

    @property
    def precision(self) -> Precision:
        return self.signature.precision

    @cached_property
    def features(self) -> Features:
        return Features.of(self.pattern)

    def features_with(self, block: tuple[int, int]) -> Features:
        """Return the features with the fill of this block shape, which is sampled if they do not list it."""
        if block not in self._features_by_block:
            self._features_by_block[block] = self.features.with_block(self.pattern, *block)
        return self._features_by_block[block]

    @cached_property
    def _features_by_block(self) -> dict[tuple[int, int], Features]:
        return {}

    @cached_property
    def operand_shapes(self) -> dict[str, Shape]:
        """The operands' full shapes. A kernel for any width gets the nominal one."""
        formula, features = self.op.formula, self.signature.nominal
        return {
            o.name: formula.operand_shape(o, features[o.name], self.pattern.size) for o in self.op.operands
        }

    @property
    def result_shape(self) -> Shape:
        return self.op.formula.result_shape(
            self.signature.result_features, self.operand_shapes, self.pattern.size
        )
