"""Dense operands as callers have them, made into what a kernel can read."""

import ctypes
import math
import sys
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from autosparse.dtypes import is_number, name_of
from autosparse.errors import InputError, InputTypeError
from autosparse.runtime.torch_tensors import is_torch, torch_to_numpy

CACHE_LINE = 64

_ALIGN_FROM = 1 << 16  # bytes; a smaller result is written sooner than it is aligned
_RECYCLE_FROM, _RECYCLE_UP_TO = 30 << 20, 256 << 20  # glibc itself reuses blocks of up to 32 MiB


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an array that starts on a cache line, which NumPy's large ones miss by 16 bytes."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -address_of(memory) % CACHE_LINE)


class Recycler:
    """Makes arrays in the memory of the last two that were let go.

    New memory costs a page fault for every few kilobytes, which can take longer than a product.
    """

    def __init__(self) -> None:
        self._spare: deque[np.ndarray] = deque(maxlen=2)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = None
        if memory is None or memory.nbytes != size:
            memory = aligned_empty((size,), np.dtype(np.uint8))
        flat = np.frombuffer(memory.data, dtype)  # every view of it keeps this array alive
        weakref.finalize(flat, self._spare.append, memory).atexit = False
        return flat.reshape(shape)


_results = Recycler()


def allocator(shape: tuple[int, ...], dtype: np.dtype) -> Callable[[], np.ndarray]:
    """Return a function that allocates results of this shape."""
    size = math.prod(shape) * dtype.itemsize
    if _RECYCLE_FROM <= size <= _RECYCLE_UP_TO:
        return partial(_results.empty, shape, dtype)
    return partial(aligned_empty if size >= _ALIGN_FROM else np.empty, shape, dtype)


def address_of(array: np.ndarray) -> int:
    """Return the address of a contiguous array with elements."""
    if not array.flags.writeable:
        return array.ctypes.data
    return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]  # several times faster


def as_numpy(name: str, value: Any) -> np.ndarray:
    """Return a dense array of numbers, sharing memory with `value` where it can."""
    if is_torch(value):
        return torch_to_numpy(name, value)
    if sp.issparse(value) or isinstance(value, np.ma.MaskedArray):
        raise InputTypeError(f"{name} must be a plain dense array, got a {type(value).__name__}")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} is not an array: {error}") from None
    if not is_number(array.dtype):
        raise InputTypeError(
            f"{name} must be a dense array of numbers, got {type(value).__name__} of {array.dtype}"
        )
    return array


def as_operand(name: str, value: Any) -> np.ndarray:
    """Convert an array that is only read, which may be one that torch has yet to conjugate."""
    return as_numpy(name, value.resolve_conj().resolve_neg() if is_torch(value) else value)


def as_target(out: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Check a caller's `out`, and return it as a NumPy array to write to."""
    if not isinstance(out, np.ndarray) and not is_torch(out):
        raise InputTypeError(f"out must be a NumPy array or a torch tensor, got {type(out).__name__}")
    require_fit(target := as_numpy("out", out), shape, dtype)
    if not target.flags.writeable:
        raise InputError("out is read-only")
    if is_torch(out):
        sys.modules["torch"].autograd.graph.increment_version(out)
    return target


def require_fit(out: Any, shape: tuple[int, ...], dtype: np.dtype) -> None:
    if out.shape != shape:
        raise InputError(f"out must have shape {shape}, got {out.shape}")
    if out.dtype != dtype:
        raise InputTypeError(f"out must be {dtype}, got {out.dtype}")


def for_kernel(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return the array contiguous and of this dtype, and copy it only if it is not."""
    flags = array.flags
    if array.dtype != dtype or not (flags.c_contiguous and flags.aligned):
        copy = aligned_empty(array.shape, dtype)
        copy[...] = array
        array = copy
    if name_of(dtype) == "bfloat16":  # NumPy cannot export it
        array = array.view(np.uint16)
    return array
