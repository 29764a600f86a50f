"""The types of a call's dense operands, which is all that is needed to prepare the call."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from autosparse.dtypes import is_number, numpy_dtype
from autosparse.errors import InputTypeError
from autosparse.matrix.pattern import Pattern
from autosparse.ops import Operator
from autosparse.ops.formulas import Shape
from autosparse.runtime.gpu_arrays import GpuArray, TorchArray
from autosparse.runtime.values import Values


class ArrayType(NamedTuple):
    cls: type  # NumPy's array, a torch tensor that is not on a GPU, or a `GpuArray`
    shape: Shape
    dtype: np.dtype
    target: str

    @staticmethod
    def of(label: str, cls: type, shape: Shape, dtype: Any, device: Any) -> ArrayType:
        if not is_number(dtype := numpy_dtype(dtype)):
            raise InputTypeError(f"{label} must be a dense array of numbers, got {cls.__name__} of {dtype}")
        if getattr(device, "type", None) == "cuda":  # a torch tensor's
            cls, device = TorchArray, device.index
        return ArrayType(cls, tuple(shape), dtype, f"cuda:{device}" if issubclass(cls, GpuArray) else "cpu")

    @property
    def in_torch(self) -> bool:
        torch = sys.modules.get("torch")
        return torch is not None and issubclass(self.cls, torch.Tensor | TorchArray)


class ValuesOfType(Values):
    """Stands for all values of one type, while a call is prepared."""

    def __init__(self, type: ArrayType, in_torch: bool) -> None:
        super().__init__(np.empty((0, *type.shape[1:]), type.dtype), in_torch)
        self._target = type.target

    @property
    def target(self) -> str:
        return self._target


@dataclass(frozen=True)
class Operands:
    """What a call passes, checked against the operator and the matrix."""

    types: dict[str, ArrayType]  # by the label that error messages give each
    shapes: dict[str, Shape]  # these three by name
    features: dict[str, Shape]
    dtypes: dict[str, np.dtype]
    result_shape: Shape
    in_torch: bool  # whether the caller gets a torch tensor

    @classmethod
    def of(cls, op: Operator, pattern: Pattern, values: Values, types: Sequence[ArrayType]) -> Operands:
        pattern.require_matrix(op.label)
        pairs = list(zip(op.operands, types, strict=True))
        shapes = {operand.name: type.shape for operand, type in pairs}
        return cls(
            types={operand.label: type for operand, type in pairs},
            shapes=shapes,
            features=op.features(pattern.size, shapes),
            dtypes={operand.name: type.dtype for operand, type in pairs},
            result_shape=op.result_shape(pattern.size, shapes, values.features),
            in_torch=any(type.in_torch for type in types) if types else values.in_torch,
        )

    @property
    def target(self) -> str:
        """The first GPU that holds an operand, or else the CPU."""
        return next((type.target for type in self.types.values() if type.target != "cpu"), "cpu")
