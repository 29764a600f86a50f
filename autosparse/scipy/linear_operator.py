"""A matrix as SciPy's solvers take one."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

from autosparse.api.kernel import Kernel
from autosparse.api.request import KernelRequest
from autosparse.api.tensor import SparseTensor, as_tensor
from autosparse.dispatch.usage import WorkloadCost
from autosparse.search.portfolio import tune_together

_BLOCK_PRODUCTS = 1000  # that a solver may be expected to ask for


def aslinearoperator(
    A: Any, *, budget: float | None = None, block: int = 0, adjoint: bool = False
) -> LinearOperator:
    """For `scipy.sparse.linalg`. It uses the log's kernels, and with a `budget` of seconds first tunes them.

    Those are the product with a vector, with blocks if the solver starts with `block` vectors, and the same
    with the adjoint if the solver uses that.
    """
    tensor = as_tensor(A)
    tensor.pattern.require_matrix("a linear operator")
    if budget is not None:
        calls = [("spmv", 1.0), *[("spmm", float(block))] * (block > 1)]
        jobs = [(_job(op, side), cost) for side in [tensor, *[tensor.T] * adjoint] for op, cost in calls]
        tune_together([WorkloadCost(job.workload, job.pin, cost, job.adopt) for job, cost in jobs], budget)
    return _Operator(tensor)


def _job(op: str, tensor: SparseTensor) -> KernelRequest:
    return KernelRequest.of(op, tensor, width=None, dtype=None, format=None, params={})


class _Operator(LinearOperator):
    def __init__(self, tensor: SparseTensor) -> None:
        super().__init__(tensor.dtype, tensor.shape)
        self._tensor = tensor

    def matvec(self, x: Any) -> Any:
        """SciPy's own checks take as long as a small product, which checks its operand anyway."""
        return self._tensor @ x if type(x) is np.ndarray and x.ndim == 1 else super().matvec(x)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Operator, (self._tensor,)

    def _matvec(self, x: Any) -> Any:
        return self._tensor @ np.asarray(x).reshape(-1)

    def _matmat(self, X: Any) -> Any:
        fits = np.can_cast(X.dtype, self.dtype)
        return self._any_width(np.asarray(X)) if fits else self._tensor @ np.asarray(X)

    def _rmatvec(self, x: Any) -> Any:
        return self._adjoint()._matvec(x)

    def _rmatmat(self, X: Any) -> Any:
        return self._adjoint()._matmat(X)

    def _adjoint(self) -> _Operator:
        return self._conjugate_transpose

    @cached_property
    def _conjugate_transpose(self) -> _Operator:
        other = self._tensor.T
        return _Operator(other.with_values(other.values.conj()) if self.dtype.kind == "c" else other)

    @cached_property
    def _any_width(self) -> Kernel:
        """So a block that shrinks as its vectors converge compiles nothing."""
        return _job("spmm", self._tensor).chosen_kernel(_BLOCK_PRODUCTS)
