"""A matrix as SciPy's solvers take one."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse import linalg

from autosparse.api.kernel import Kernel
from autosparse.api.request import KernelRequest
from autosparse.api.tensor import SparseTensor, as_tensor
from autosparse.dispatch.usage import WorkloadCost
from autosparse.errors import InputError
from autosparse.scipy.live_matrix import LiveMatrix
from autosparse.search.portfolio import tune_together

_BLOCK_PRODUCTS = 1000  # that a solver may be expected to ask for


def aslinearoperator(
    A: Any, *, budget: float | None = None, block: int = 0, adjoint: bool = False
) -> linalg.LinearOperator:
    """Return an operator for `scipy.sparse.linalg`, which uses the log's kernels.

    As SciPy's own does, it follows later changes to a SciPy matrix or a NumPy array. With a `budget` of
    seconds it first tunes the product with a vector, with blocks if the solver starts with `block` vectors,
    and the same with the adjoint if the solver uses that.
    """
    if isinstance(A, np.ndarray):
        return linalg.aslinearoperator(A)
    operator = _Operator(A if sp.issparse(A) else as_tensor(A))
    if budget is not None:
        sides = [operator.matrix, operator.transpose_matrix] if adjoint else [operator.matrix]
        costs = {1: 1.0, 2: float(block)} if block > 1 else {1: 1.0}  # by the operand's axes
        uses = [side.cost(axes, cost) for side in sides for axes, cost in costs.items()]
        tune_together([use for use in uses if use], budget)
    return operator


aslinearoperator.__module__ = "autosparse"  # so that pickles name only what is public


class _Operator(linalg.LinearOperator):
    def __init__(self, source: Any) -> None:
        if len(source.shape) != 2:
            raise InputError(f"A must have two axes for a linear operator, got shape {source.shape}")
        if isinstance(source, SparseTensor) and source.stored.is_absent:
            source = source.astype(np.float64)  # as SciPy reads a pattern
        super().__init__(source.dtype, source.shape)
        self._source = source
        self.matrix = _Snapshot(source) if isinstance(source, SparseTensor) else LiveMatrix(source)

    @cached_property
    def transpose_matrix(self) -> _Snapshot | LiveMatrix:
        return self.matrix.T

    def matvec(self, x: Any) -> Any:
        """SciPy's own checks take as long as a small product, which checks its operand anyway."""
        return self.matrix @ x if type(x) is np.ndarray and x.ndim == 1 else super().matvec(x)

    def __reduce__(self) -> tuple[Any, ...]:
        return aslinearoperator, (self._source,)

    def _matvec(self, x: Any) -> Any:
        return self.matrix @ np.asarray(x).reshape(-1)

    def _matmat(self, X: Any) -> Any:
        return self.matrix @ np.asarray(X)

    def _rmatvec(self, x: Any) -> Any:
        return self._rmatmat(np.asarray(x).reshape(-1))

    def _rmatmat(self, X: Any) -> Any:
        if self._source.dtype.kind == "c":
            return (self.transpose_matrix @ np.asarray(X).conj()).conj()
        return self.transpose_matrix @ np.asarray(X)


class _Snapshot:
    """The products of a `SparseTensor`, which may be packed in any format since it never changes."""

    def __init__(self, tensor: SparseTensor) -> None:
        self._tensor = tensor

    @property
    def T(self) -> _Snapshot:
        return _Snapshot(self._tensor.T)

    def __matmul__(self, X: np.ndarray) -> np.ndarray:
        if X.ndim == 2 and np.can_cast(X.dtype, self._tensor.dtype):
            return self._any_width(X)
        return self._tensor @ X

    def cost(self, axes: int, cost: float) -> WorkloadCost:
        request = self._request("spmv" if axes == 1 else "spmm")
        return WorkloadCost(request.workload, request.pin, cost, request.adopt)

    @cached_property
    def _any_width(self) -> Kernel:
        """So a block that shrinks as its vectors converge compiles nothing."""
        return self._request("spmm").chosen_kernel(_BLOCK_PRODUCTS)

    def _request(self, op: str) -> KernelRequest:
        return KernelRequest.of(op, self._tensor, width=None, dtype=None, format=None, params={})
