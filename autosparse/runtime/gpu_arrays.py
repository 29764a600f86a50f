"""Arrays on a GPU: torch's, CuPy's, and the driver's own for callers who have neither.

What a call allocates or converts comes from its operands' library, on that library's current stream.
"""

from __future__ import annotations

import math
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from autosparse.dtypes import name_of, numpy_dtype
from autosparse.errors import InputTypeError
from autosparse.hardware import driver
from autosparse.runtime.arrays import as_operand
from autosparse.runtime.torch_tensors import is_torch, numpy_to_torch, refuse_gradient

ALIGNMENT = 16  # bytes, of an array that can be read 128 bits at a time


class GpuArray(ABC):
    """A dense array on a GPU. `owner` is the array as its caller knows it."""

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
        return self.address % ALIGNMENT == 0

    @property
    @abstractmethod
    def address(self) -> int: ...

    @property
    @abstractmethod
    def stream(self) -> int:
        """The stream that is now current in its library, for its GPU."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> GpuArray:
        """Return a new array of the same library, on the same GPU."""

    @abstractmethod
    def upload(self, array: np.ndarray) -> GpuArray:
        """Return a new array like `empty`, with these contents. Any stream can read them at once."""

    @abstractmethod
    def to_numpy(self) -> np.ndarray: ...

    def converted(self, dtype: np.dtype, *, copy: bool = False) -> GpuArray:
        """Return it contiguous and in this dtype. Unless `copy`, that may be this array itself."""
        return self if dtype == self.dtype and not copy else self.upload(self.to_numpy().astype(dtype))


class LibraryArray(GpuArray):
    """An array of torch or CuPy. The static methods take the library's own array, which saves time."""

    @property
    def address(self) -> int:
        return self.address_of(self.owner)

    @property
    def stream(self) -> int:
        return self.stream_getter()()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> GpuArray:
        return type(self)(self.new(self.owner, shape, self.native_dtype(dtype)))  # type: ignore[call-arg]

    @property
    @abstractmethod
    def is_contiguous(self) -> bool: ...

    @abstractmethod
    def stream_getter(self) -> Callable[[], int]:
        """Return a function that gives `stream`, and does not keep this array alive."""

    @abstractmethod
    def assign(self, source: GpuArray) -> None:
        """Copy a result into this array. The source may be this array, which a kernel has written."""

    @abstractmethod
    def on_its_device(self) -> AbstractContextManager[Any]:
        """Return a context in which the library's functions can take this array."""

    @staticmethod
    @abstractmethod
    def stable_argsort(keys: Any) -> Any: ...

    @staticmethod
    @abstractmethod
    def address_of(owner: Any) -> int: ...

    @staticmethod
    @abstractmethod
    def device_of(owner: Any) -> int: ...

    @staticmethod
    @abstractmethod
    def plain_address(given: Any) -> int:
        """Return the address of an aligned, contiguous array that needs no further check, or else 0."""

    @staticmethod
    @abstractmethod
    def native_dtype(dtype: np.dtype) -> Any: ...

    @staticmethod
    @abstractmethod
    def new(like: Any, shape: tuple[int, ...], native_dtype: Any) -> Any: ...

    @staticmethod
    @abstractmethod
    def mark_written(owner: Any) -> None: ...


class TorchArray(LibraryArray):
    def __init__(self, tensor: Any) -> None:
        super().__init__(tensor, tuple(tensor.shape), numpy_dtype(tensor.dtype), tensor.get_device())

    @property
    def is_contiguous(self) -> bool:
        return self.owner.is_contiguous() and not self.owner.is_neg()

    def stream_getter(self) -> Callable[[], int]:
        """Use the function that Triton and Inductor do: the public one builds a `Stream` at each call."""
        return partial(sys.modules["torch"]._C._cuda_getCurrentRawStream, self.device)

    def upload(self, array: np.ndarray) -> GpuArray:
        target = self.empty(array.shape, array.dtype)
        target.owner.copy_(numpy_to_torch(np.require(array, requirements=("C", "W"))))  # which waits
        return target

    def to_numpy(self) -> np.ndarray:
        return as_operand("an array", self.owner.cpu())

    def converted(self, dtype: np.dtype, *, copy: bool = False) -> GpuArray:
        if dtype == self.dtype and self.is_contiguous and not copy:
            return self
        target = self.empty(self.shape, dtype)
        target.owner.copy_(self.owner)
        return target

    def assign(self, source: GpuArray) -> None:
        if source is not self:
            self.owner.copy_(source.owner)
        self.mark_written(self.owner)

    def on_its_device(self) -> AbstractContextManager[Any]:
        return nullcontext()

    @staticmethod
    def stable_argsort(keys: Any) -> Any:
        return keys.argsort(stable=True)

    @staticmethod
    def address_of(owner: Any) -> int:
        return owner.data_ptr()

    @staticmethod
    def device_of(owner: Any) -> int:
        return owner.get_device()

    @staticmethod
    def plain_address(given: Any) -> int:
        torch = sys.modules["torch"]
        if type(given) is not torch.Tensor and type(given) is not torch.nn.Parameter:
            return 0
        if (given.requires_grad and torch.is_grad_enabled()) or torch.autograd.forward_ad._current_level >= 0:
            return 0
        try:
            address = given.data_ptr()
        except RuntimeError:  # it is sparse, or stands for another tensor
            return 0
        return address if given.is_contiguous() and not given.is_neg() and not address % ALIGNMENT else 0

    @staticmethod
    def native_dtype(dtype: np.dtype) -> Any:
        return getattr(sys.modules["torch"], name_of(dtype))

    @staticmethod
    def new(like: Any, shape: tuple[int, ...], native_dtype: Any) -> Any:
        return like.new_empty(shape, dtype=native_dtype)

    @staticmethod
    def mark_written(owner: Any) -> None:
        sys.modules["torch"].autograd.graph.increment_version(owner)  # autograd may have saved it


class CupyArray(LibraryArray):
    def __init__(self, array: Any) -> None:
        super().__init__(array, array.shape, array.dtype, array.device.id)

    @property
    def is_contiguous(self) -> bool:
        return self.owner.flags.c_contiguous

    def stream_getter(self) -> Callable[[], int]:
        current_stream, device = sys.modules["cupy"].cuda.get_current_stream, self.device
        return lambda: current_stream(device).ptr

    def upload(self, array: np.ndarray) -> GpuArray:
        with self.owner.device:
            return CupyArray(sys.modules["cupy"].array(array, order="C", blocking=True))

    def to_numpy(self) -> np.ndarray:
        return self.owner.get()

    def converted(self, dtype: np.dtype, *, copy: bool = False) -> GpuArray:
        with self.owner.device:
            return CupyArray(self.owner.astype(dtype, order="C", copy=copy))

    def assign(self, source: GpuArray) -> None:
        if source is not self:
            with self.owner.device:
                self.owner[...] = source.owner

    def on_its_device(self) -> AbstractContextManager[Any]:
        return self.owner.device

    @staticmethod
    def stable_argsort(keys: Any) -> Any:
        return sys.modules["cupy"].argsort(keys)  # its only kind is stable

    @staticmethod
    def address_of(owner: Any) -> int:
        return owner.data.ptr

    @staticmethod
    def device_of(owner: Any) -> int:
        return owner.device.id

    @staticmethod
    def plain_address(given: Any) -> int:
        if type(given) is not sys.modules["cupy"].ndarray or not given.flags.c_contiguous:
            return 0
        address = given.data.ptr
        return 0 if address % ALIGNMENT else address

    @staticmethod
    def native_dtype(dtype: np.dtype) -> Any:
        return dtype

    @staticmethod
    def new(like: Any, shape: tuple[int, ...], native_dtype: Any) -> Any:
        with like.device:
            return sys.modules["cupy"].empty(shape, native_dtype)

    @staticmethod
    def mark_written(owner: Any) -> None:
        pass


class DriverArray(GpuArray):
    """Memory straight from the driver, which is used on the default stream. Freeing it waits for the GPU."""

    stream = 0

    def __init__(self, device: int, shape: tuple[int, ...] = (0,), dtype: Any = np.uint8) -> None:
        super().__init__(None, shape, np.dtype(dtype), device)
        self._context, self._address = driver.context(device), 0
        if self.nbytes:
            self._address = self._context.allocate(self.nbytes)
            weakref.finalize(self, self._context.free, self._address).atexit = False

    @property
    def address(self) -> int:
        return self._address

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> DriverArray:
        return DriverArray(self.device, shape, dtype)

    def upload(self, array: np.ndarray) -> DriverArray:
        target = self.empty(array.shape, array.dtype)
        target.write(array)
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
    """Return a dense array of numbers that is only to be read, wherever it is. Nothing is copied."""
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
    """Copy an array that is on a GPU to the host. Return anything else as it is."""
    value = as_array("an array", value) if on_gpu(value) else value
    return value.to_numpy() if isinstance(value, GpuArray) else value


def first_on_gpu(arrays: dict[str, Any]) -> GpuArray | None:
    """Return the first of these arrays that is on a GPU. Any others there must share its library and GPU."""
    on_gpus = [(name, array) for name, array in arrays.items() if isinstance(array, GpuArray)]
    for name, array in on_gpus[1:]:
        if _place(array) != _place(on_gpus[0][1]):
            raise InputTypeError(
                f"{name} must be a {_place(on_gpus[0][1])} like {on_gpus[0][0]}, got a {_place(array)}"
            )
    return on_gpus[0][1] if on_gpus else None


def _place(array: GpuArray) -> str:
    return f"{'torch tensor' if isinstance(array, TorchArray) else 'CuPy array'} on cuda:{array.device}"
