"""A SciPy matrix that its owner may change between two products."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from autosparse.backends.cpu.in_place import IN_PLACE, InPlaceProduct
from autosparse.backends.defaults import with_defaults
from autosparse.dispatch import choice
from autosparse.dispatch.usage import WorkloadCost
from autosparse.dtypes import Precision, name_of
from autosparse.errors import InputError
from autosparse.knobs import Config
from autosparse.matrix.pattern import Pattern
from autosparse.ops import OPERATORS
from autosparse.schedule.signature import Signature
from autosparse.schedule.workload import Workload

_KERNEL_DTYPES = ("float32", "float64", "complex64", "complex128")


class LiveMatrix:
    """Multiplies by the arrays that a SciPy matrix has at the time of the call.

    Where those are not CSR arrays of what is multiplied, or the kernels lack the dtype, SciPy does it.
    """

    def __init__(self, matrix: Any, transposed: bool = False) -> None:
        self._matrix, self._transposed = matrix, transposed
        self._has_rows = matrix.format == ("csc" if transposed else "csr")
        self._checked: Sequence[Any] = (None, None, None)  # the arrays and shape that `_pattern` is of
        self._products: dict[tuple[int, np.dtype], InPlaceProduct] = {}  # by the operand's axes and the dtype
        if self._has_rows:
            self._check()

    @property
    def T(self) -> LiveMatrix:
        return LiveMatrix(self._matrix, not self._transposed)

    def __matmul__(self, X: np.ndarray) -> np.ndarray:
        matrix = self._matrix
        dtype = np.promote_types(matrix.dtype, X.dtype)
        if not self._has_rows or name_of(dtype) not in _KERNEL_DTYPES or not X.size or not matrix.data.size:
            return (matrix.T if self._transposed else matrix) @ X
        indptr, indices, data = matrix.indptr, matrix.indices, matrix.data
        if (
            indptr is not self._checked[0]
            or indices is not self._checked[1]
            or matrix.shape != self._checked[2]
        ):
            self._check()
        if len(X) != (cols := self._pattern.shape[1]):
            raise InputError(f"the operand must have {cols} rows, got shape {X.shape}")
        if indptr[-1] > min(len(indices), len(data)):
            raise InputError("the matrix's indptr ends past its indices or its data")
        if (X.ndim, dtype) not in self._products:
            workload = self._workload(X.ndim, dtype)
            self._adopt(workload, choice.choose(workload, IN_PLACE, None, calls=1)[0])
        return self._products[X.ndim, dtype](indptr, indices, data, X)

    def cost(self, axes: int, cost: float) -> WorkloadCost | None:
        """Return what to tune for products with operands of so many axes, unless SciPy does those."""
        if not self._has_rows or name_of(self._matrix.dtype) not in _KERNEL_DTYPES:
            return None
        workload = self._workload(axes, self._matrix.dtype)
        return WorkloadCost(workload, IN_PLACE, cost, partial(self._adopt, workload))

    def _check(self) -> None:
        """Check arrays that the matrix did not have before. As in SciPy, writes into them are trusted."""
        matrix = self._matrix
        shape = matrix.shape[::-1] if self._transposed else matrix.shape
        self._pattern = Pattern.from_csr(matrix.indptr, matrix.indices[: matrix.indptr[-1]], shape)
        self._checked, self._products = (matrix.indptr, matrix.indices, matrix.shape), {}

    def _workload(self, axes: int, dtype: np.dtype) -> Workload:
        op = OPERATORS["spmv" if axes == 1 else "spmm"].bind(1)
        features = {op.operands[0].name: () if axes == 1 else (None,)}
        return Workload.of(Signature.of(op, features, (), Precision.of(dtype)), self._pattern)

    def _adopt(self, workload: Workload, config: Config) -> None:
        config = with_defaults({**config, **IN_PLACE.knobs}, workload)
        index_dtype = np.promote_types(self._matrix.indptr.dtype, self._matrix.indices.dtype)
        product = InPlaceProduct(workload, config, np.promote_types(index_dtype, np.int32))
        self._products[len(workload.result_shape), workload.dtype] = product
