"""A SciPy matrix that its owner may change between two products."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from autosparse.backends.cpu.in_place import IN_PLACE, InPlaceProduct
from autosparse.dispatch.dispatcher import Dispatcher
from autosparse.dispatch.usage import WorkloadCost
from autosparse.dtypes import Precision, name_of
from autosparse.errors import InputError
from autosparse.hardware.devices import host_cpu
from autosparse.matrix.pattern import Pattern
from autosparse.ops import OPERATORS
from autosparse.ops.formulas import Shape
from autosparse.schedule.signature import Signature
from autosparse.schedule.workload import Workload

_KERNEL_DTYPES = ("float32", "float64", "complex64", "complex128")


class LiveMatrix:
    """Multiplies by the arrays that a SciPy matrix, or its transpose, has at the time of the call.

    SciPy does it where those are neither CSR's nor CSC's, or the kernels lack the dtype.
    """

    def __init__(self, matrix: Any, threads: int | None, calls: float, transposed: bool = False) -> None:
        self._matrix, self._threads, self._calls, self._transposed = matrix, threads, calls, transposed
        self._is_compressed = matrix.format in ("csr", "csc")
        self._by_rows = matrix.format == ("csc" if transposed else "csr")
        self._checked: Sequence[Any] = (None, None, None)  # the index arrays and the shape
        if self._is_compressed:
            self._check()

    @property
    def T(self) -> LiveMatrix:
        return LiveMatrix(self._matrix, self._threads, self._calls, not self._transposed)

    def __matmul__(self, X: np.ndarray) -> np.ndarray:
        matrix = self._matrix
        dtype = np.promote_types(matrix.dtype, X.dtype)
        if (
            not self._is_compressed
            or name_of(dtype) not in _KERNEL_DTYPES
            or not X.size
            or not matrix.data.size
        ):
            return self.to_scipy() @ X
        indptr, indices, data = matrix.indptr, matrix.indices, matrix.data
        if (
            indptr is not self._checked[0]
            or indices is not self._checked[1]
            or matrix.shape != self._checked[2]
        ):
            self._check()
        if indptr[-1] > min(len(indices), len(data)):
            raise InputError("the matrix's indptr ends past its indices or its data")
        return self._product_for(X.shape, dtype)(indptr, indices, data, X)

    def to_scipy(self) -> Any:
        return self._matrix.T if self._transposed else self._matrix

    def cost(self, features: Shape, cost: float) -> WorkloadCost | None:
        """Return what to tune for operands with these features, if the product has a schedule to tune."""
        if not self._by_rows or name_of(self._matrix.dtype) not in _KERNEL_DTYPES:
            return None
        dispatcher = self._dispatcher
        workload = Workload.of(
            _signature(features, self._matrix.dtype), dispatcher.pattern, threads=self._threads
        )
        return WorkloadCost(workload, IN_PLACE, cost, functools.partial(dispatcher.adopt, workload))

    def _check(self) -> None:
        """Check arrays that the matrix did not have before. As in SciPy, writes into them are trusted."""
        matrix = self._matrix
        shape = matrix.shape if matrix.format == "csr" else matrix.shape[::-1]
        pattern = stored = Pattern.from_csr(matrix.indptr, matrix.indices[: matrix.indptr[-1]], shape)
        if not self._by_rows:  # only its sizes choose the schedule, so an even spread of entries stands in
            indptr = np.linspace(0, stored.nnz, shape[1] + 1).astype(np.int32)
            pattern = Pattern(shape[::-1], indptr, np.zeros(stored.nnz, np.int32), None)
        self._dispatcher = Dispatcher(pattern, IN_PLACE, self._threads)
        self._dispatcher.expect(self._calls if self._by_rows else 1)
        index_dtype = np.result_type(matrix.indptr, matrix.indices, np.int32)
        prepare = functools.partial(
            _product, self._dispatcher, index_dtype, None if self._by_rows else stored.indptr
        )
        self._product_for = functools.lru_cache(1024)(prepare)
        self._checked = matrix.indptr, matrix.indices, matrix.shape


def _product(
    dispatcher: Dispatcher, index: np.dtype, indptr: Any, shape: Shape, dtype: np.dtype
) -> InPlaceProduct:
    if shape[0] != (cols := dispatcher.pattern.shape[1]):
        raise InputError(f"the operand must have {cols} rows, got shape {shape}")
    kernel = dispatcher.tier_for(_signature(shape[1:], dtype), host_cpu()).kernel
    assert kernel
    return InPlaceProduct(kernel, index, shape, indptr)


def _signature(features: Shape, dtype: np.dtype) -> Signature:
    op = OPERATORS["spmm" if features else "spmv"].bind(1)
    return Signature.of(op, {op.operands[0].name: features}, (), Precision.of(dtype))
