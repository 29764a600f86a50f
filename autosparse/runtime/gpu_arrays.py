"""Arrays on a GPU: torch's, CuPy's, and our own for callers who have neither.

What a call allocates or converts comes from its operands' library, on that library's current stream.
"""

from __future__ import annotations

import math
import sys
import weakref
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from autosparse.dtypes import name_of, numpy_dtype
from autosparse.errors import InputTypeError
from autosparse.hardware import driver
from autosparse.runtime.arrays import as_operand
from autosparse.runtime.torch_tensors import is_torch, numpy_to_torch, refuse_gradient


class GpuArray(ABC):
    """`owner` is the array as its caller knows it."""

    def __init__(self, owner: Any, shape: tuple[int, ...], dtype: np.dtype, device: int) -> None:
        self.owner, self.shape, self.dtype, self.device = owner, shape, dtype, device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_aligned(self) -> bool:
        """Whether it can be read 128 bits at a time."""
        return self.address % 16 == 0

    @property
    @abstractmethod
    def address(self) -> int: ...

    @property
    @abstractmethod
    def stream(self) -> int: ...

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> GpuArray:
        """A new array of the same library, on the same GPU."""

    @abstractmethod
    def upload(self, array: np.ndarray) -> GpuArray:
        """As `empty`, with this content."""

    @abstractmethod
    def to_numpy(self) -> np.ndarray: ...

    def converted(self, dtype: np.dtype, *, copy: bool = False) -> GpuArray:
        """Contiguous and of this dtype. Unless `copy`, it is this array if that is so already."""
        return self if dtype == self.dtype and not copy else self.upload(self.to_numpy().astype(dtype))


class LibraryArray(GpuArray):
    """One that a caller holds, and so may pass as `out`."""

    @property
    @abstractmethod
    def is_contiguous(self) -> bool: ...

    def assign(self, source: GpuArray) -> None:
        """`source` may be this array, which a kernel has written."""
        if source is not self:
            self.owner[...] = source.owner


class TorchArray(LibraryArray):
    def __init__(self, tensor: Any) -> None:
        super().__init__(tensor, tuple(tensor.shape), numpy_dtype(tensor.dtype), tensor.get_device())

    @property
    def address(self) -> int:
        return self.owner.data_ptr()

    @property
    def stream(self) -> int:
        return sys.modules["torch"].cuda.current_stream(self.device).cuda_stream

    @property
    def is_contiguous(self) -> bool:
        return self.owner.is_contiguous() and not self.owner.is_neg()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> GpuArray:
        return TorchArray(self.owner.new_empty(shape, dtype=_torch_dtype(dtype)))

    def upload(self, array: np.ndarray) -> GpuArray:
        (target := self.empty(array.shape, array.dtype)).owner.copy_(numpy_to_torch(array.copy()))
        return target

    def to_numpy(self) -> np.ndarray:
        return as_operand("an array", self.owner.cpu())

    def converted(self, dtype: np.dtype, *, copy: bool = False) -> GpuArray:
        if dtype == self.dtype and self.is_contiguous and not copy:
            return self
        (target := self.empty(self.shape, dtype)).owner.copy_(self.owner)
        return target

    def assign(self, source: GpuArray) -> None:
        super().assign(source)
        sys.modules["torch"].autograd.graph.increment_version(self.owner)  # autograd may have saved it


class CupyArray(LibraryArray):
    def __init__(self, array: Any) -> None:
        super().__init__(array, array.shape, array.dtype, array.device.id)

    @property
    def address(self) -> int:
        return self.owner.data.ptr

    @property
    def stream(self) -> int:
        with self.owner.device:
            return sys.modules["cupy"].cuda.get_current_stream().ptr

    @property
    def is_contiguous(self) -> bool:
        return self.owner.flags.c_contiguous

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> GpuArray:
        with self.owner.device:
            return CupyArray(sys.modules["cupy"].empty(shape, dtype))

    def upload(self, array: np.ndarray) -> GpuArray:
        with self.owner.device:
            return CupyArray(sys.modules["cupy"].array(array, order="C"))

    def to_numpy(self) -> np.ndarray:
        return self.owner.get()

    def assign(self, source: GpuArray) -> None:
        with self.owner.device:
            super().assign(source)

    def converted(self, dtype: np.dtype, *, copy: bool = False) -> GpuArray:
        with self.owner.device:
            return CupyArray(self.owner.astype(dtype, order="C", copy=copy))


class OwnArray(GpuArray):
    stream = 0  # the default one

    def __init__(self, device: int, shape: tuple[int, ...] = (0,), dtype: Any = np.uint8) -> None:
        super().__init__(None, shape, np.dtype(dtype), device)
        self._context, self._address = driver.context(device), 0
        if self.nbytes:
            self._address = self._context.allocate(self.nbytes)
            weakref.finalize(self, self._context.free, self._address).atexit = False

    @property
    def address(self) -> int:
        return self._address

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> OwnArray:
        return OwnArray(self.device, shape, dtype)

    def upload(self, array: np.ndarray) -> OwnArray:
        (target := self.empty(array.shape, array.dtype)).write(array)
        return target

    def write(self, array: np.ndarray) -> None:
        if self.nbytes:
            source = np.ascontiguousarray(array)
            self._context.upload(self.address, source.ctypes.data, self.nbytes)

    def to_numpy(self) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        if self.nbytes:
            self._context.download(array.ctypes.data, self.address, self.nbytes)
        return array


def on_gpu(value: Any) -> bool:
    cupy = sys.modules.get("cupy")
    return bool(value.is_cuda if is_torch(value) else cupy and isinstance(value, cupy.ndarray))


def as_array(name: str, value: Any) -> GpuArray | np.ndarray:
    """A dense array of numbers that is only read, wherever it is. Nothing is copied."""
    if isinstance(value, GpuArray):
        return value
    if not on_gpu(value):
        return as_operand(name, value)
    if not is_torch(value):
        return CupyArray(value)
    refuse_gradient(name, value)
    if value.layout is not sys.modules["torch"].strided:
        raise InputTypeError(f"{name} must be a dense tensor, got {value.layout}")
    return TorchArray(value.detach() if value.requires_grad else value)


def on_host(value: Any) -> Any:
    """A copy of an array that is on a GPU. Anything else stays as it is."""
    value = as_array("an array", value) if on_gpu(value) else value
    return value.to_numpy() if isinstance(value, GpuArray) else value


def common_home(arrays: dict[str, Any]) -> GpuArray | None:
    """The first of these that is on a GPU. All others that are must share its library and GPU."""
    there = [(name, array) for name, array in arrays.items() if isinstance(array, GpuArray)]
    for name, array in there[1:]:
        if _place(array) != _place(there[0][1]):
            raise InputTypeError(
                f"{name} must be a {_place(there[0][1])} like {there[0][0]}, got a {_place(array)}"
            )
    return there[0][1] if there else None


def _place(array: GpuArray) -> str:
    return f"{'torch tensor' if isinstance(array, TorchArray) else 'CuPy array'} on cuda:{array.device}"


def _torch_dtype(dtype: np.dtype) -> Any:
    return getattr(sys.modules["torch"], name_of(dtype))
