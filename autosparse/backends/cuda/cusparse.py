"""cuSPARSE's generic API, called directly: the baseline that a GPU's kernels are measured against.

NVIDIA's cuda-bindings does not cover this library, so it is called through ctypes.
"""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Mapping
from ctypes import byref, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

import numpy as np

from autosparse.concurrency.lazy import cached_property
from autosparse.dtypes import name_of
from autosparse.errors import DeviceError
from autosparse.hardware import driver
from autosparse.ops.terms import VALUE
from autosparse.runtime.gpu_arrays import DriverArray
from autosparse.schedule.workload import Workload

# The enumerations of cusparse.h and library_types.h
_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_AS_IS, _TRANSPOSED = 0, 1
_INDEX_32, _FROM_ZERO, _ROW_MAJOR = 2, 0, 2


class Algorithm(NamedTuple):
    routine: str
    format: str
    number: int


ALGORITHMS = {
    "spmv": [Algorithm("SpMV", "csr", 2), Algorithm("SpMV", "csr", 3), Algorithm("SpMV", "coo", 1)],
    "spmm": [
        *(Algorithm("SpMM", "csr", number) for number in (4, 6, 12)),  # CSR_ALG1 to CSR_ALG3
        *(Algorithm("SpMM", "coo", number) for number in (1, 5)),  # COO_ALG1 and COO_ALG4
    ],
    "sddmm": [Algorithm("SDDMM", "csr", 0)],
}


def algorithms_for(workload: Workload, arrays: Mapping[str, np.ndarray]) -> list[Algorithm]:
    """Return cuSPARSE's ways to make this call. There are none if it is not installed."""
    operands = [arrays[name] for name in workload.operand_shapes]
    axes = 1 if workload.op.name == "spmv" else 2
    is_plain = arrays[VALUE.name].ndim == 1 and all(x.ndim == axes and x.size for x in operands)
    has_one_width = len({operand.shape[1:] for operand in operands}) == 1
    if is_plain and has_one_width and workload.pattern.nnz and name_of(workload.dtype) in _DATA_TYPES:
        return ALGORITHMS.get(workload.op.name, []) if _library() else []
    return []


class Problem:
    """One copy of a workload's arrays on the GPU, with 32-bit indices. The dense ones are row-major."""

    def __init__(self, workload: Workload, arrays: Mapping[str, np.ndarray]) -> None:
        like, pattern = DriverArray(workload.gpu.ordinal), workload.pattern
        self.workload, self._given_values = workload, arrays[VALUE.name]
        self.indptr, self.indices = like.upload(pattern.indptr), like.upload(pattern.indices)
        self.values = like.upload(pattern.to_sorted_order(self._given_values))
        self.operands = [like.upload(arrays[name]) for name in workload.operand_shapes]
        self.out = like.upload(np.zeros(workload.result_shape, workload.dtype))

    @cached_property
    def rows(self) -> DriverArray:
        pattern = self.workload.pattern
        return self.out.upload(np.repeat(np.arange(pattern.shape[0], dtype=np.int32), pattern.row_lengths))

    def result(self) -> np.ndarray:
        """Return the operator's result, from what the latest call left."""
        out = self.out.to_numpy().astype(np.float64)
        if not self.workload.op.formula.per_entry:
            return out
        return self.workload.pattern.to_given_order(out) * self._given_values.astype(np.float64)


class CusparseCall:
    """An algorithm whose descriptors, buffer and preprocessing are ready. It runs on the default stream.

    Its SDDMM does less than ours: it does not multiply by the matrix's values.
    """

    def __init__(self, algorithm: Algorithm, problem: Problem) -> None:
        """Raise `DeviceError` if this version lacks the algorithm for these types."""
        self._problem, self._context = problem, driver.context(problem.out.device)
        self._dtype = _DATA_TYPES[name_of(problem.workload.dtype)]
        self._routine = f"cusparse{algorithm.routine}"
        with self._context:
            self._arguments = self._describe(algorithm)
            _call(f"{self._routine}_bufferSize", *self._arguments, byref(size := c_size_t()))
            self._buffer = DriverArray(problem.out.device, (max(size.value, 1),))
            self._arguments.append(c_void_p(self._buffer.address))
            if preprocess := getattr(_library(), f"{self._routine}_preprocess", None):
                preprocess(*self._arguments)  # optional, and some algorithms refuse it

    def __call__(self) -> None:
        with self._context:
            _call(self._routine, *self._arguments)

    def _describe(self, algorithm: Algorithm) -> list[Any]:
        problem, is_double = self._problem, self._dtype == _DATA_TYPES["float64"]
        scalar = ctypes.c_double if is_double else ctypes.c_float
        one, zero = ctypes.pointer(scalar(1)), ctypes.pointer(scalar(0))
        dense = list(map(self._dense, problem.operands))
        if algorithm.routine == "SDDMM":
            product = [_AS_IS, _TRANSPOSED, one, *dense, zero, self._sparse("csr", problem.out)]
        else:
            operations = [_AS_IS] if algorithm.routine == "SpMV" else [_AS_IS, _AS_IS]
            sparse = self._sparse(algorithm.format, problem.values)
            product = [*operations, one, sparse, *dense, zero, self._dense(problem.out)]
        compute_type = _DATA_TYPES["float64" if is_double else "float32"]
        return [_handle(self._context), *product, compute_type, algorithm.number]

    def _sparse(self, format: str, values: DriverArray) -> c_void_p:
        problem = self._problem
        sizes = map(c_int64, problem.workload.pattern.size)
        rows = problem.indptr if format == "csr" else problem.rows
        addresses = (c_void_p(array.address) for array in (rows, problem.indices, values))
        index_types = [_INDEX_32, _INDEX_32] if format == "csr" else [_INDEX_32]
        return self._create(
            format.title(), "SpMat", *sizes, *addresses, *index_types, _FROM_ZERO, self._dtype
        )

    def _dense(self, array: DriverArray) -> c_void_p:
        sides, address = list(map(c_int64, array.shape)), c_void_p(array.address)
        if array.ndim == 1:
            return self._create("DnVec", "DnVec", *sides, address, self._dtype)
        return self._create("DnMat", "DnMat", *sides, sides[1], address, self._dtype, _ROW_MAJOR)

    def _create(self, kind: str, family: str, *args: Any) -> c_void_p:
        _call(f"cusparseCreate{kind}", byref(descriptor := c_void_p()), *args)
        weakref.finalize(self, getattr(_library(), f"cusparseDestroy{family}"), descriptor).atexit = False
        return descriptor


def _call(function: str, *args: Any) -> None:
    if status := getattr(_library(), function)(*args):
        raise DeviceError(f"{function} failed with status {status}")


@functools.cache
def _handle(context: driver.Context) -> c_void_p:
    _call("cusparseCreate", byref(handle := c_void_p()))
    return handle


@functools.cache
def _library() -> Any:
    """Load cuSPARSE from where torch, CuPy, pip or the CUDA Toolkit put it. Return None if none did."""
    from cuda import pathfinder

    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cusparse").abs_path)
    except (RuntimeError, OSError):
        return None
