"""Segment reductions. Their indices are new at every call, so nothing is packed and the log is not asked."""

from __future__ import annotations

import functools
from numbers import Integral
from typing import Any

import numpy as np

from autosparse.api.tracing import torch_routing
from autosparse.backends import backend_for
from autosparse.errors import InputError
from autosparse.hardware.devices import device_for, host_cpu
from autosparse.matrix.pattern import MAX_SIZE, checked_count, integer_vector
from autosparse.ops import Operator
from autosparse.runtime.arrays import as_operand, for_kernel
from autosparse.runtime.gpu_arrays import GpuArray, as_array, first_on_gpu, on_gpu, on_host
from autosparse.runtime.torch_tensors import is_compiling, is_plain, is_torch, is_traced, numpy_to_torch

_INDEX_DTYPES = np.dtype(np.int32), np.dtype(np.int64)
_INTEGERS = int, Integral  # the latter alone is slow


def reduce_segments(op: Operator, data: Any, indices: Any, segment_ids: Any, num_segments: Any) -> Any:
    if is_traced(data):
        return _as_torch_op(op, data, indices, segment_ids, num_segments)
    in_torch = type(data) is not np.ndarray and is_torch(data)
    data, indices, ids, rows = _checked(data, indices, segment_ids, num_segments)
    if not all(data.shape[1:]):  # there is nothing to compute, and so no kernel to make the checks
        _require_in_place(indices, ids, rows, data.shape[0])
    backend = backend_for(host_cpu())
    if _any_on_gpu(*map(type, (data, indices, ids))):
        like: Any = first_on_gpu({"data": data, "indices": indices, "segment_ids": ids})
        backend = backend_for(device_for(f"cuda:{like.device}"))
    if (result := backend.reduce_segments(op, data, indices, ids, rows)) is None:
        _require_in_place(indices, ids, rows, data.shape[0])
    return numpy_to_torch(result) if in_torch and not is_torch(result) else result


def _checked(data: Any, indices: Any, segment_ids: Any, num_segments: Any) -> tuple[Any, Any, Any, int]:
    """Check the arguments' types and shapes, and return them as a back end takes them."""
    if not (data.dtype.char in "fd" if type(data) is np.ndarray else is_plain(data)):
        data = as_array("data", data)
    indices, ids = _indices("indices", indices), _indices("segment_ids", segment_ids)
    shape, (count,) = data.shape, ids.shape
    if checked_count(indices.shape[0]) != count:
        raise InputError(
            f"segment_ids must have an id for each of the {indices.shape[0]} indices, got {count}"
        )
    if not shape or shape[0] > MAX_SIZE:
        raise InputError(f"data must have a first axis of at most {MAX_SIZE:,}, got shape {tuple(shape)}")
    if num_segments is None:
        num_segments = min(max(int(getattr(ids, "owner", ids)[-1]) + 1, 0), MAX_SIZE) if count else 0
    elif getattr(num_segments, "ndim", None) == 0:
        num_segments = num_segments.item()
    if not isinstance(num_segments, _INTEGERS) or not 0 <= (rows := int(num_segments)) <= MAX_SIZE:
        raise InputError(f"num_segments must be an integer from 0 to {MAX_SIZE:,}, got {num_segments!r}")
    return data, indices, ids, rows


def _as_torch_op(op: Operator, data: Any, indices: Any, ids: Any, rows: Any) -> Any:
    if not is_compiling() and on_gpu(data):  # the op checks the indices there, with no wait
        rows = _checked(data.detach(), indices, ids, rows)[-1]
    elif not is_compiling():  # a call on no features makes all the checks
        rows = len(reduce_segments(op, data.detach().new_empty(len(data), 0), indices, ids, rows))
    elif rows is None:
        raise InputError("num_segments must be given where a compiler is tracing")
    return torch_routing().segments(op, data, indices, ids, rows)


@functools.cache
def _any_on_gpu(*classes: type) -> bool:
    return any(issubclass(cls, GpuArray) for cls in classes)


@functools.cache
def _is_index_dtype(torch_dtype: Any) -> bool:
    return str(torch_dtype) in ("torch.int32", "torch.int64")


def _indices(name: str, given: Any) -> Any:
    if type(given) is np.ndarray:
        if given.ndim == 1 and given.dtype in _INDEX_DTYPES and given.flags.carray:
            return given
    elif is_plain(given) and given.ndim == 1 and _is_index_dtype(given.dtype):
        return given
    if on_gpu(given):
        there: Any = as_array(name, given)
        integer_vector(name, np.empty((1,) * there.ndim, there.dtype))
        return there.converted(_INDEX_DTYPES[there.dtype != _INDEX_DTYPES[0]])
    array = integer_vector(name, as_operand(name, given) if is_torch(given) else given)
    return for_kernel(array, _INDEX_DTYPES[array.dtype != _INDEX_DTYPES[0]])


def _require_in_place(indices: Any, ids: Any, rows: int, cols: int) -> None:
    """Repeat the kernel's check of the indices in NumPy, to raise an error that names the cause."""
    indices, ids = (as_operand("an array", on_host(array)) for array in (indices, ids))
    if (falls := np.flatnonzero(ids[1:] < ids[:-1])).size:
        raise InputError(f"segment_ids must be sorted, but {ids[falls[0] + 1]} follows {ids[falls[0]]}")
    for name, array, size, limit in (
        ("segment_ids", ids, rows, "num_segments"),
        ("indices", indices, cols, "len(data)"),
    ):
        if array.size and (array.min() < 0 or array.max() >= size):
            got = f"{array.min()} to {array.max()}"
            raise InputError(f"{name} must be at least 0 and below {limit}, {size}; got {got}")
