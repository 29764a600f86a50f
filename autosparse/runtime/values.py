"""A sparse tensor's values, wherever they are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from autosparse.errors import InputError
from autosparse.matrix.pattern import Pattern
from autosparse.ops.structural import Launcher, Structural
from autosparse.runtime.gpu_arrays import GpuArray, as_array, on_host
from autosparse.runtime.torch_tensors import is_torch, numpy_to_torch


class Values:
    """An array with a line for each entry, on the host or on a GPU, that nobody changes.

    An array of None means that there are no values: every entry is one, in whatever dtype a call has.
    Values that autograd or a compiler follows are a subclass, `autosparse.torch.values.TracedValues`.
    """

    tensor: Any = None  # what autograd or a compiler follows

    def __init__(self, array: np.ndarray | GpuArray | None = None, in_torch: bool = False) -> None:
        """With `in_torch`, callers get torch tensors back even where no operand is one."""
        self._array, self.in_torch, self.is_absent = array, in_torch, array is None
        self.is_on_gpu = isinstance(array, GpuArray)
        self.is_complex = array is not None and array.dtype.kind == "c"
        self.attachments: dict[str, Any] = {}  # for a front end, which keeps there what it derives from them

    @staticmethod
    def copy_of(given: Any, nnz: int, copy: Callable[[np.ndarray, bool], Values] | None = None) -> Values:
        """Check and copy a caller's values. `copy` is a quicker way for those on the host."""
        if given is None:
            return Values()
        array = as_array("values", given.detach() if is_torch(given) and given.requires_grad else given)
        require_entries(array.shape, nnz)
        if isinstance(array, GpuArray):
            return Values(array.converted(array.dtype, copy=True), is_torch(given))
        if copy and array.dtype.isnative:
            return copy(array, is_torch(given))
        return Values(array.astype(array.dtype.type, order="C"), is_torch(given))

    @staticmethod
    def adopting(array: Any) -> Values:
        """Return values that are this array itself, which its owner must not change while they live."""
        return Values(as_array("values", array), is_torch(array))

    @property
    def array(self) -> np.ndarray | GpuArray | None:
        return self._array

    @property
    def dtype(self) -> np.dtype | None:
        return None if self._array is None else self._array.dtype

    @property
    def features(self) -> tuple[int, ...]:
        return () if self._array is None else self._array.shape[1:]

    @property
    def target(self) -> str:
        return f"cuda:{self._array.device}" if isinstance(self._array, GpuArray) else "cpu"

    def on_host(self, nnz: int, dtype_of_ones: Any = np.float32) -> np.ndarray:
        return np.ones(nnz, dtype_of_ones) if (array := self.array) is None else on_host(array)

    def for_caller(self, nnz: int) -> Any:
        """Return a read-only NumPy array or, since torch and CuPy have none, a copy."""
        if isinstance(self._array, GpuArray):
            return self._array.converted(self._array.dtype, copy=True).owner
        if self.in_torch:
            return numpy_to_torch(self.on_host(nnz).copy())
        view = self.on_host(nnz).view()
        view.flags.writeable = False
        return view

    def astype(self, dtype: np.dtype, nnz: int) -> Values:
        if isinstance(self._array, GpuArray):
            return Values(self._array.converted(dtype), self.in_torch)
        return Values(self.on_host(nnz).astype(dtype), self.in_torch)

    def take(self, entries: np.ndarray) -> Values:
        """Return the values of these entries."""
        if self._array is None:
            return self
        taken = on_host(self.array)[entries]
        return Values(
            self._array.upload(taken) if isinstance(self._array, GpuArray) else taken, self.in_torch
        )

    def moved_by(self, formula: Structural, passes: Launcher, pattern: Pattern) -> tuple[Any, ...]:
        """Run an operator that moves the values. Return its pattern, its values and its further arrays."""
        pattern, values, *arrays = formula.run(passes, pattern, on_host(self.array))
        if isinstance(home := self._array, GpuArray):
            return (
                pattern,
                Values(home.upload(values), self.in_torch),
                *(home.upload(a).owner for a in arrays),
            )
        return (
            pattern,
            Values(values, self.in_torch),
            *(map(numpy_to_torch, arrays) if self.in_torch else arrays),
        )


def require_entries(shape: tuple[int, ...], nnz: int) -> None:
    if shape[:1] != (nnz,):
        raise InputError(f"values must have shape ({nnz}, ...), one for each entry; got {tuple(shape)}")
