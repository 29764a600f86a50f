"""Kernels that run on a caller's own CSR arrays, and so follow every change to them."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from autosparse.backends.cpu.in_place import IN_PLACE, InPlaceProduct
from autosparse.dispatch import lookups
from autosparse.dispatch.dispatcher import Dispatcher
from autosparse.dispatch.usage import WorkloadCost
from autosparse.dtypes import Precision
from autosparse.errors import InputError
from autosparse.hardware.devices import host_cpu
from autosparse.matrix.pattern import MatrixSize, Pattern, checked_indptr, indices_within
from autosparse.ops import OPERATORS
from autosparse.ops.formulas import Shape
from autosparse.schedule.signature import Signature
from autosparse.schedule.workload import Workload

KERNEL_DTYPES = ("float32", "float64", "complex64", "complex128")


class LivePattern:
    """Checks a pair of index arrays once, and keeps no reference to them. As in SciPy, writes are trusted."""

    def __init__(
        self, indptr: np.ndarray, indices: np.ndarray, shape: Any, threads: int | None, calls: float
    ) -> None:
        self.shape, self._threads = shape, threads
        index_dtype = np.result_type(indptr, indices, np.int32)
        indices = indices[: indptr[-1]]
        if calls > 1 or lookups.may_be_logged(MatrixSize(shape[0], shape[1], len(indices)), None):
            pattern = Pattern.from_csr(indptr, indices, shape)
        else:
            indices_within("column", indices, shape[1])
            pattern = _stand_in(shape, checked_indptr(indptr, shape[0], len(indices)))
        self._dispatcher = Dispatcher(pattern, IN_PLACE, threads)
        self._dispatcher.expect(calls)
        self._product_for = functools.lru_cache(1024)(_Products(self._dispatcher, index_dtype).prepare)

    def multiply(self, transposed: bool, arrays: Iterable[Any], X: np.ndarray, dtype: np.dtype) -> np.ndarray:
        indptr, indices, data = arrays
        if len(indptr) != self.shape[0] + 1 or indptr[-1] > min(len(indices), len(data)):
            raise InputError("the matrix's indptr does not fit its shape, its indices or its data")
        return self._product_for(transposed, X.shape, dtype)(indptr, indices, data, X)

    def cost(self, pattern: Pattern, features: Shape, dtype: np.dtype, cost: float) -> WorkloadCost:
        """Return what to tune for operands with these features. `pattern` is that of the arrays."""
        workload = Workload.of(product_signature(features, dtype), pattern, threads=self._threads)
        return WorkloadCost(workload, IN_PLACE, cost, functools.partial(self._dispatcher.adopt, workload))


class _Products:
    def __init__(self, dispatcher: Dispatcher, index_dtype: np.dtype) -> None:
        self._by_rows, self._index_dtype, self._indptr = dispatcher, index_dtype, dispatcher.pattern.indptr
        self._by_columns: Dispatcher | None = None

    def prepare(self, transposed: bool, shape: Shape, dtype: np.dtype) -> InPlaceProduct:
        dispatcher = self._transposed() if transposed else self._by_rows
        kernel = dispatcher.tier_for(product_signature(shape[1:], dtype), host_cpu()).kernel
        assert kernel
        return InPlaceProduct(kernel, self._index_dtype, shape, self._indptr if transposed else None)

    def _transposed(self) -> Dispatcher:
        if self._by_columns is None:
            rows, cols, nnz = self._by_rows.pattern.size
            even = _stand_in((cols, rows), np.linspace(0, nnz, cols + 1).astype(np.int32))
            self._by_columns = Dispatcher(even, IN_PLACE, self._by_rows.threads)
        return self._by_columns


def _stand_in(shape: tuple[int, int], indptr: np.ndarray) -> Pattern:
    """Return a pattern with these row lengths, which is all that a default schedule depends on."""
    return Pattern(shape, indptr, np.zeros(indptr[-1], np.int32), None)  # the zeros are never touched


def product_signature(features: Shape, dtype: np.dtype) -> Signature:
    op = OPERATORS["spmm" if features else "spmv"].bind(1)
    return Signature.of(op, {op.operands[0].name: features}, (), Precision.of(dtype))
