"""Finding the prepared call for a set of operands."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, Protocol

import numpy as np

from autosparse.errors import AutosparseError
from autosparse.ops.terms import Operand
from autosparse.runtime.call import Call
from autosparse.runtime.gpu_arrays import LibraryArray, as_array, on_gpu
from autosparse.runtime.operands import ArrayType
from autosparse.runtime.torch_tensors import is_torch

_CAPACITY = 1024

_type_of = attrgetter("__class__", "shape", "dtype", "device")


class Callee(Protocol):
    """What is called, such as an operator. It must be hashable."""

    @property
    def operands(self) -> Sequence[Operand]: ...


Prepare = Callable[[Any, list[ArrayType]], Call]


class CallCache:
    """Prepares a call once for each callee and each combination of its operands' types."""

    def __init__(self, prepare: Prepare) -> None:
        self._find: Any = functools.lru_cache(_CAPACITY)(functools.partial(_prepare, prepare))
        self.clear = self._find.cache_clear

    def prepared(self, callee: Callee, arrays: Sequence[np.ndarray]) -> Call:
        """Return the call that `run` makes on these NumPy arrays."""
        return self._find(callee, False, *map(_type_of, arrays))

    def run(self, callee: Callee, operands: Sequence[Any], out: Any) -> Any:
        try:
            call = self._find(callee, False, *map(_type_of, operands))
        except AutosparseError:
            raise
        except (AttributeError, TypeError):  # a list has no shape, and CuPy's device no hash
            call = None
        if call is None:
            operands = _converted(callee, operands)
            call = self._find(callee, True, *map(_type_of, operands))
            operands = [array.owner if isinstance(array, LibraryArray) else array for array in operands]
        return call.run(operands, out)


def types_of(callee: Callee, operands: Sequence[Any]) -> list[ArrayType]:
    return _checked(callee, list(map(_type_of, _converted(callee, operands))))


def _converted(callee: Callee, operands: Sequence[Any]) -> list[Any]:
    return [
        given if is_torch(given) and not on_gpu(given) else as_array(operand.label, given)
        for operand, given in zip(callee.operands, operands, strict=True)
    ]


def _checked(callee: Callee, types: Sequence[tuple[Any, ...]]) -> list[ArrayType]:
    return [ArrayType.of(operand.label, *type) for operand, type in zip(callee.operands, types, strict=True)]


def _prepare(prepare: Prepare, callee: Callee, converted: bool, *types: tuple[Any, ...]) -> Any:
    """Return None for operands that must first be converted."""
    if not converted and not all(_is_plain(cls, device) for cls, _, _, device in types):
        return None
    return prepare(callee, _checked(callee, types))


def _is_plain(cls: type, device: Any) -> bool:
    torch = sys.modules.get("torch")
    return cls is np.ndarray or (
        torch is not None and cls in (torch.Tensor, torch.nn.Parameter) and device.type in ("cpu", "cuda")
    )
