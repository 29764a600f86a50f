"""Segment reductions on the CPU, which run straight from the caller's indices and sorted ids."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from autosparse.backends.cpu.defaults import WORK_PER_THREAD, default_threads, work_of
from autosparse.backends.cpu.modules import load_code
from autosparse.backends.cpu.plan import CpuPlan, CpuSpec
from autosparse.backends.defaults import with_defaults
from autosparse.dtypes import name_of, numpy_dtype
from autosparse.hardware.devices import host_cpu
from autosparse.hardware.threads import thread_limit
from autosparse.ops import Operator
from autosparse.ops.formulas import Shape
from autosparse.runtime.arrays import allocator, as_operand, for_kernel
from autosparse.runtime.torch_tensors import numpy_to_torch
from autosparse.schedule.workload import Workload

_USUAL_LENGTH, _PREFETCH = 16, 16  # entries
_WIDE_BYTES = 256  # of a row of data, from which prefetching pays even out of the L2 cache


def segment_spec(workload: Workload, index_dtype: str, id_dtype: str, prefetch: int = 0) -> CpuSpec:
    config = with_defaults({"prefetch": prefetch}, workload, _USUAL_LENGTH)
    return replace(CpuPlan.of(workload, config).spec, index_dtype=index_dtype, id_dtype=id_dtype)


def reduce_segments(op: Operator, data: Any, indices: Any, ids: Any, rows: int) -> Any:
    is_large = data.nbytes > host_cpu().l2 * 1024
    kernel = _kernel_for(op, data.shape[1:], data.dtype, indices.dtype, ids.dtype, is_large)
    return kernel.run(data, indices, ids, rows)


class _SegmentKernel:
    def __init__(
        self, op: Operator, features: Shape, data: Any, indices: Any, ids: Any, is_large: bool
    ) -> None:
        """`data`, `indices` and `ids` are dtypes. Data that `is_large` does not stay in the L2 cache."""
        data, indices, ids = map(numpy_dtype, (data, indices, ids))
        self._features, self._dtype = tuple(features), op.formula.result_dtype(None, [data])
        workload = Workload.of_segments(op, self._features, data, "cpu")
        self._signature, self._dtype_read = workload.signature, workload.dtype
        self._shared_from = 2 * WORK_PER_THREAD // max(work_of(self._signature, host_cpu(), (0, 0), 1), 1)
        self._converts = data != workload.dtype or name_of(data) == "bfloat16"
        is_wide = self._signature.iteration.size * workload.dtype.itemsize >= _WIDE_BYTES
        prefetch = _PREFETCH if is_large or is_wide else 0
        spec = segment_spec(workload, name_of(indices), name_of(ids), prefetch)
        self._code = load_code(spec) if all(features) else None

    def run(self, data: Any, indices: Any, ids: Any, rows: int) -> Any:
        dtype, cols, in_torch = self._dtype_read, data.shape[0], type(data) is not np.ndarray
        out = written = allocator((rows, *self._features), dtype)()
        if self._converts or not (in_torch or data.flags.carray):
            data, written = for_kernel(as_operand("data", data), dtype), for_kernel(out, dtype)
        threads = tasks = 1
        if ids.shape[0] + 2 * rows >= self._shared_from:  # asking for the limits takes microseconds
            threads, chunks = default_threads(
                self._signature, host_cpu(), (rows, cols), ids.shape[0], thread_limit(None)
            )
            tasks = threads * chunks
        arrays = _as_argument(ids), _as_argument(indices), _as_argument(data), written
        if self._code and self._code.run(
            in_torch, tasks, threads, np.array([rows, cols, cols, tasks]), *arrays
        ):
            return None
        result = out if dtype is self._dtype else out.astype(self._dtype, copy=False)
        return numpy_to_torch(result) if in_torch else result


def _as_argument(array: Any) -> Any:
    return array if type(array) is np.ndarray else (array.data_ptr(), array.numel())


_kernel_for = functools.lru_cache(maxsize=64)(_SegmentKernel)
