"""A matrix as SciPy's solvers take one."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse import linalg

from autosparse.api.request import KernelRequest
from autosparse.api.structure import Structure
from autosparse.api.tensor import SparseTensor, as_tensor, tensor_of
from autosparse.concurrency.lazy import cached_property
from autosparse.dispatch.choice import checked_calls
from autosparse.dispatch.dispatcher import Dispatcher
from autosparse.dispatch.usage import WorkloadCost
from autosparse.dtypes import name_of
from autosparse.errors import InputError
from autosparse.hardware.threads import thread_limit
from autosparse.matrix.pattern import Pattern
from autosparse.scipy.arrays import csc_array, csr_array, multiply
from autosparse.scipy.live_matrix import ARRAYS, LiveMatrix
from autosparse.scipy.live_pattern import KERNEL_DTYPES


def aslinearoperator(
    A: Any,
    *,
    budget: float | None = None,
    block: int = 0,
    adjoint: bool = False,
    threads: int | None = None,
    expected_calls: float | None = None,
) -> linalg.LinearOperator:
    """Return an operator for `scipy.sparse.linalg`, which uses the log's kernels.

    As SciPy's own does, it follows later changes to a SciPy matrix or a NumPy array. With a `budget` of
    seconds it first tunes the product with a vector, with blocks if the solver starts with `block` vectors,
    and the same with the adjoint if the solver uses that. `threads` and `expected_calls` are as in `compile`.
    """
    if threads is not None:
        thread_limit(threads)
    if expected_calls is not None:
        expected_calls = checked_calls(expected_calls)
    if isinstance(A, np.ndarray | linalg.LinearOperator):
        return linalg.aslinearoperator(A)
    if isinstance(A, csr_array | csc_array) and budget is None and threads is None and expected_calls is None:
        return _ArrayOperator(A)
    operator = _Operator(A if sp.issparse(A) else as_tensor(A), threads, expected_calls)
    if budget is not None:
        from autosparse.search.portfolio import tune_together

        sides = [operator.matrix, operator.transpose_matrix] if adjoint else [operator.matrix]
        widths = [(), (block,)] if block > 1 else [()]
        uses = [side.cost(features, math.prod(features)) for side in sides for features in widths]
        tune_together([use for use in uses if use], budget)
    return operator


aslinearoperator.__module__ = "autosparse"  # so that pickles name only what is public


class _ArrayOperator(linalg.LinearOperator):
    """An array's own products. SciPy's operator would keep a copy for the adjoint, which goes stale."""

    def __init__(self, array: csr_array | csc_array) -> None:
        super().__init__(array.dtype, array.shape)
        self.sparse_matrix = array

    def _matmat(self, X: Any) -> Any:
        return self.sparse_matrix @ X

    def _rmatmat(self, X: Any) -> Any:
        return _conjugate_product(self.sparse_matrix.T, X, self.sparse_matrix.dtype)

    _matvec, _rmatvec = _matmat, _rmatmat


class _Operator(linalg.LinearOperator):
    def __init__(self, source: Any, threads: int | None, expected_calls: float | None) -> None:
        if len(source.shape) != 2:
            raise InputError(f"A must have two axes for a linear operator, got shape {source.shape}")
        if isinstance(source, SparseTensor) and source.stored.is_absent:
            source = source.astype(np.float64)  # as SciPy reads a pattern
        super().__init__(source.dtype, source.shape)
        self.sparse_matrix = source
        self._options: dict[str, Any] = {"threads": threads, "expected_calls": expected_calls}
        self.matrix: _Snapshot | _Follower
        if not isinstance(source, SparseTensor):
            self.matrix = _Follower(
                source, LiveMatrix(threads, 1 if expected_calls is None else expected_calls)
            )
        elif threads is None and expected_calls is None:
            self.matrix = _Snapshot(source, None)
        else:  # the tensor's own calls keep their settings
            dispatcher = Dispatcher(source.pattern, source.structure.pin, threads)
            self.matrix = _Snapshot(tensor_of(Structure(dispatcher), source.stored), expected_calls)

    @cached_property
    def transpose_matrix(self) -> _Snapshot | _Follower:
        return self.matrix.T

    def matvec(self, x: Any) -> Any:
        """SciPy's own checks take as long as a small product, which checks its operand anyway."""
        return self.matrix @ x if type(x) is np.ndarray and x.ndim == 1 else super().matvec(x)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(aslinearoperator, **self._options), (self.sparse_matrix,)

    def _matvec(self, x: Any) -> Any:
        return self.matrix @ np.asarray(x).reshape(-1)

    def _matmat(self, X: Any) -> Any:
        return self.matrix.to_scipy() @ X if sp.issparse(X) else self.matrix @ np.asarray(X)

    def _rmatvec(self, x: Any) -> Any:
        return self._rmatmat(np.asarray(x).reshape(-1))

    def _rmatmat(self, X: Any) -> Any:
        if sp.issparse(X):
            return self.matrix.to_scipy().T.conj() @ X
        return _conjugate_product(self.transpose_matrix, np.asarray(X), self.sparse_matrix.dtype)


def _conjugate_product(matrix: Any, X: Any, dtype: np.dtype) -> Any:
    """Return the product with the conjugate of a matrix of this dtype, without a copy of the matrix."""
    return (matrix @ X.conj()).conj() if dtype.kind == "c" else matrix @ X


class _Follower:
    """The products of a SciPy matrix, or its transpose, with the arrays that it has at each call."""

    def __init__(self, matrix: Any, live: LiveMatrix, transposed: bool = False) -> None:
        self._matrix, self._live, self._transposed = matrix, live, transposed
        if matrix.format in ("csr", "csc") and self._follow().fits_kernels(matrix.shape):
            self._live.pattern(matrix.shape if matrix.format == "csr" else matrix.shape[::-1])  # to check it

    @property
    def T(self) -> _Follower:
        return _Follower(self._matrix, self._live, not self._transposed)

    def __matmul__(self, X: np.ndarray) -> np.ndarray:
        if self._matrix.format not in ("csr", "csc"):
            return self.to_scipy() @ X
        product = multiply(self._follow(), self._matrix, self._transposed, X)
        return self.to_scipy() @ X if product is None else product

    def to_scipy(self) -> Any:
        return self._matrix.T if self._transposed else self._matrix

    def cost(self, features: tuple[int, ...], cost: float) -> WorkloadCost | None:
        """Return what to tune for operands with these features, if the product has a schedule to tune."""
        matrix = self.to_scipy()
        if matrix.format != "csr" or name_of(matrix.dtype) not in KERNEL_DTYPES:
            return None
        pattern = Pattern.from_csr(matrix.indptr, matrix.indices[: matrix.nnz], matrix.shape)
        return self._follow().pattern(matrix.shape).cost(pattern, features, matrix.dtype, cost)

    def _follow(self) -> LiveMatrix:
        for name in ARRAYS:
            self._live = self._live.having(name, getattr(self._matrix, name))
        return self._live


class _Snapshot:
    """The products of a `SparseTensor`, which may be packed in any format since it never changes."""

    def __init__(self, tensor: SparseTensor, expected_calls: float | None) -> None:
        self._tensor, self._expected_calls = tensor, expected_calls
        if expected_calls is not None:
            tensor.structure.dispatcher.expect(expected_calls)

    @property
    def T(self) -> _Snapshot:
        return _Snapshot(self._tensor.T, self._expected_calls)

    def __matmul__(self, X: np.ndarray) -> np.ndarray:
        return self._tensor @ X

    def to_scipy(self) -> Any:
        return self._tensor.to_scipy()

    def cost(self, features: tuple[int, ...], cost: float) -> WorkloadCost:
        op, width = ("spmm", features) if features else ("spmv", None)
        threads = self._tensor.structure.dispatcher.threads
        request = KernelRequest.of(
            op, self._tensor, width=width, dtype=None, format=None, params={}, threads=threads
        )
        return WorkloadCost(request.workload, request.pin, cost, request.adopt)
