"""The dense operands of one call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from autosparse.matrix.pattern import Pattern
from autosparse.ops import Operator
from autosparse.ops.formulas import Shape
from autosparse.ops.iteration import result_features
from autosparse.runtime.gpu_arrays import GpuArray, as_array, common_home
from autosparse.schedule.workload import Workload


@dataclass(frozen=True)
class Operands:
    """What a call passes, by name, checked against the matrix."""

    given: dict[str, Any]
    shapes: dict[str, Shape]
    features: dict[str, Shape]
    dtypes: dict[str, np.dtype]
    home: GpuArray | None  # one of those that are on a GPU

    @classmethod
    def of(cls, op: Operator, pattern: Pattern, given: Sequence[Any]) -> Operands:
        pattern.require_matrix(op.name)
        named = {operand.name: value for operand, value in zip(op.operands, given, strict=True)}
        arrays = {name: as_array(name, value) for name, value in named.items()}
        features = {o.name: op.formula.features(o, arrays[o.name].shape, pattern) for o in op.operands}
        shapes, dtypes = (
            {name: getattr(a, part) for name, a in arrays.items()} for part in ("shape", "dtype")
        )
        return cls(named, shapes, features, dtypes, common_home(arrays))

    def result_shape(self, workload: Workload) -> Shape:
        signature, formula = workload.signature, workload.op.formula
        features = signature.result_features
        if signature.symbolic:
            features = result_features(formula, signature.nominal | self.features)
        return formula.result_shape(features, self.shapes, workload.pattern)
