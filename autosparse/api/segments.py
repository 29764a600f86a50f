"""Segment reductions. Their indices are new at every call, so nothing is packed and the log is not asked."""

from __future__ import annotations

import functools
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from autosparse.backends.cpu.defaults import default_threads
from autosparse.backends.cpu.modules import load_code
from autosparse.backends.cpu.plan import CpuPlan
from autosparse.backends.cuda import segments as gpu_segments
from autosparse.backends.defaults import with_defaults
from autosparse.dtypes import name_of, numpy_dtype
from autosparse.errors import InputError
from autosparse.hardware.devices import host_cpu
from autosparse.matrix.pattern import MAX_SIZE, Pattern, checked_count, integer_vector
from autosparse.ops import Operator
from autosparse.ops.formulas import Shape
from autosparse.ops.segment import segment_sum
from autosparse.runtime import shutdown
from autosparse.runtime.arrays import allocator, as_operand, for_kernel
from autosparse.runtime.gpu_arrays import GpuArray, as_array, common_home, on_gpu, on_host
from autosparse.runtime.torch_tensors import is_compiling, is_plain, is_torch, is_traced, numpy_to_torch
from autosparse.schedule.signature import Signature, kernel_dtype, result_dtype
from autosparse.schedule.workload import Workload, thread_limit

_CPU, _CHECKS = host_cpu(), segment_sum.bind(1)
_USUAL_LENGTH, _PREFETCH = 16, 16  # entries
_WIDE_BYTES = 256  # of a row of data, from which prefetching pays even out of the L2 cache
_INDEX_DTYPES = np.dtype(np.int32), np.dtype(np.int64)


def reduce_segments(op: Operator, data: Any, indices: Any, segment_ids: Any, num_segments: Any) -> Any:
    if is_traced(data):
        return _as_torch_op(op.name, data, indices, segment_ids, num_segments)
    in_torch, data = is_torch(data), data if is_plain(data) else as_array("data", data)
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
    if not isinstance(num_segments, int | Integral) or not 0 <= (rows := int(num_segments)) <= MAX_SIZE:
        raise InputError(f"num_segments must be an integer from 0 to {MAX_SIZE:,}, got {num_segments!r}")
    if home := common_home({"data": data, "indices": indices, "segment_ids": ids}):
        arrays = (_beside(home, array) for array in (data, indices, ids))
        if (total := gpu_segments.reduce(op, rows, *arrays)) is None:
            _require_in_place(indices, ids, rows, shape[0])
        return total
    kernel = _kernel(op, shape[1:], data.dtype, indices.dtype, ids.dtype, data.nbytes > _CPU.l2 * 1024)
    result = kernel.run(data, indices, ids, rows, in_torch)
    return numpy_to_torch(result) if in_torch else result


def _as_torch_op(name: str, data: Any, indices: Any, ids: Any, rows: Any) -> Any:
    import torch

    from autosparse.torch import routing

    indices, ids = (routing.as_torch(array, data.device).to(data.device) for array in (indices, ids))
    if not is_compiling():  # a call on no features makes all the checks
        rows = len(reduce_segments(_CHECKS, data.detach().new_empty(len(data), 0), indices, ids, rows))
    elif rows is None:
        raise InputError("num_segments must be given where a compiler is tracing")
    return routing.segments(name, torch.stack([ids.long(), indices.long()]), data, rows)


class _Kernel:
    def __init__(
        self, op: Operator, features: Shape, data: Any, indices: Any, ids: Any, is_large: bool
    ) -> None:
        """For arrays of these dtypes. Data that `is_large` does not stay in the L2 cache."""
        data, indices, ids = map(numpy_dtype, (data, indices, ids))
        self._features, self._dtype = tuple(features), result_dtype(op, None, [data])
        self._signature = Signature.of(op, {"data": self._features}, (), kernel_dtype(self._dtype))
        self._converts = data != self._signature.dtype or name_of(data) == "bfloat16"
        if all(features):
            workload = Workload(self._signature, Pattern.from_coo([], [], (0, 0)), _CPU, 1)
            is_wide = self._signature.iteration.size * self._signature.dtype.itemsize >= _WIDE_BYTES
            config = with_defaults({"prefetch": _PREFETCH * (is_large or is_wide)}, workload, _USUAL_LENGTH)
            spec = CpuPlan.of(workload, config).spec
            self._code = load_code(replace(spec, index_dtype=name_of(indices), id_dtype=name_of(ids)))

    @shutdown.calls_kernels
    def run(self, data: Any, indices: Any, ids: Any, rows: int, in_torch: bool) -> np.ndarray:
        if shutdown.exiting_thread:
            shutdown.park()
        dtype, cols = self._signature.dtype, data.shape[0]
        out = written = allocator((rows, *self._features), dtype)()
        if self._converts or type(data) is np.ndarray:
            data, written = for_kernel(as_operand("data", data), dtype), for_kernel(out, dtype)
        if all(self._features):
            allowed, launch = thread_limit(None), self._code.pool.launchers[in_torch]
            threads, chunks = default_threads(self._signature, _CPU, (rows, cols), ids.shape[0], allowed)
            sizes = np.array([rows, cols, cols, threads * chunks])
            if not launch(self._code.task, threads * chunks, threads, sizes, ids, indices, data, written):
                return out.astype(self._dtype, copy=False)
        _require_in_place(indices, ids, rows, cols)
        return out.astype(self._dtype, copy=False)


_kernel = functools.lru_cache(maxsize=64)(_Kernel)


def _beside(home: GpuArray, array: Any) -> GpuArray:
    return array if isinstance(array, GpuArray) else home.upload(as_operand("an array", array))


def _indices(name: str, given: Any) -> Any:
    if is_plain(given) and given.ndim == 1 and str(given.dtype) in ("torch.int32", "torch.int64"):
        return given
    if on_gpu(given):
        there: Any = as_array(name, given)
        integer_vector(name, np.empty((1,) * there.ndim, there.dtype))
        return there.converted(_INDEX_DTYPES[there.dtype != _INDEX_DTYPES[0]])
    array = integer_vector(name, as_operand(name, given) if is_torch(given) else given)
    return for_kernel(array, _INDEX_DTYPES[array.dtype != _INDEX_DTYPES[0]])


def _require_in_place(indices: Any, ids: Any, rows: int, cols: int) -> None:
    """The kernel's own test, slower but with the cause."""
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
