"""A solver's arguments, as the fused passes need them. SciPy solves what they cannot."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import scipy.sparse as sp

from autosparse.api.tensor import SparseTensor
from autosparse.linalg.matrix import SolverMatrix
from autosparse.linalg.vectors import Vectors
from autosparse.matrix.pattern import MAX_SIZE

LEAST_ENTRIES = 20_000  # below which the passes do not repay the millisecond that preparing them takes
_FIRST_FORECAST = 8  # iterations. Each later one comes after half as many again
_MOST_TO_COME = 30  # iterations for each that has been made, where the residual has not yet fallen


class System:
    """A real system `A @ x = b` with its preconditioner and its stopping rule."""

    def __init__(self, A: Any, dtype: np.dtype, M: Any, maxiter: int, products: int) -> None:
        self.maxiter, self.tolerance = maxiter, 0.0
        self._matrix, self._products = SolverMatrix(A, dtype), products
        self._vectors = Vectors(self._matrix)
        self.x = self._vectors.add("x")
        self._diagonal = None if M is None else _diagonal_of(M)
        self._M = _as_operator(M) if M is not None and self._diagonal is None else None
        self._iteration, self._next_forecast, self._first_norm = 0, _FIRST_FORECAST, math.inf

    @classmethod
    def of(
        cls, A: Any, b: Any, x0: Any, rtol: float, atol: Any, maxiter: Any, M: Any, *, products: int
    ) -> System | None:
        """Return None for what SciPy should solve or refuse. An iteration has so many `products`."""
        A, b = getattr(A, "sparse_matrix", A), np.asarray(b)  # which our linear operators have
        start = None if x0 is None else np.asarray(x0)
        has_plain_limits = (
            isinstance(atol, Real) and float(atol) >= 0 and isinstance(maxiter, Integral | None)
        )
        if not (has_plain_limits and _can_fuse(A, M, [b] if start is None else [b, start])):
            return None
        dtype = np.dtype(np.float32 if _dtype_of(A) == b.dtype == np.float32 else np.float64)
        system = cls(A, dtype, M, 10 * len(b) if maxiter is None else int(maxiter), products)
        system._start(b.ravel(), start, float(rtol), float(atol))
        return system if system._first_norm else None  # SciPy returns a `b` of zeros as it is

    def _start(self, b: np.ndarray, x0: np.ndarray | None, rtol: float, atol: float) -> None:
        v = self._vectors
        v.add("r", b)
        self._first_norm = math.sqrt(v.run(_squares)[0])
        self.tolerance = max(atol, rtol * self._first_norm)
        v.add("q")
        if x0 is not None and x0.any():
            self.x[:] = x0.ravel()
            v.multiply("q", "x", _subtract_product)

    def vectors(
        self, names: Sequence[str], preconditioned: Mapping[str, str], stores_scaled: bool
    ) -> Vectors:
        """Return `x`, the residual `r`, the diagonal `d` and these further vectors, which start as zeros.

        `preconditioned` names a vector for `M` times each of some others. It is just another name for that
        one if there is no `M`, or if `M` is diagonal and the solver multiplies by `d` wherever it reads it.
        """
        v, diagonal = self._vectors, self._diagonal
        for name in names:
            v.add(name)
        if diagonal is None or (diagonal == diagonal[0]).all():
            v.add_number("d", 1.0 if diagonal is None else diagonal[0])
        else:
            v.add("d", diagonal)
        for name, source in preconditioned.items():
            if self._M is not None or (stores_scaled and diagonal is not None):
                v.add(name)
            else:
                v.add_alias(name, source)
        return v

    def precondition(self, result: str, operand: str) -> bool:
        """Apply a preconditioner that the passes have not, and return whether there is one."""
        if self._M is not None:
            self._vectors[result][:] = self._M.matvec(self._vectors[operand])
        return self._M is not None

    def has_converged(self, r_r: float) -> bool:
        """Start an iteration. The matrix is told now and then how many more products to expect."""
        if (norm := math.sqrt(r_r)) < self.tolerance:
            return True
        if self._iteration == 0:
            self._first_norm = norm
        elif self._iteration == self._next_forecast:
            self._next_forecast += self._iteration // 2
            self._matrix.expect(self._products * self._iterations_to_come(norm))
        self._iteration += 1
        self._matrix.count(self._products)
        return False

    def _iterations_to_come(self, norm: float) -> float:
        """Assume that the residual goes on falling as it has so far."""
        ratio: float = _MOST_TO_COME
        if self.tolerance > 0 and norm < self._first_norm:
            ratio = min(ratio, math.log(self.tolerance / norm) / math.log(norm / self._first_norm))
        return min(self.maxiter - self._iteration, ratio * self._iteration)


def _can_fuse(A: Any, M: Any, vectors: list[np.ndarray]) -> bool:
    """Return whether the system is real, sparse, large enough and of matching shapes."""
    if not _is_sparse(A) or not LEAST_ENTRIES <= A.nnz <= MAX_SIZE or hasattr(A, "psolve"):
        return False
    size = A.shape[0]
    matrices = [A] if M is None else [A, M]
    dtypes = [np.dtype(getattr(each, "dtype", None)) for each in (*matrices, *vectors)]
    return (
        all(getattr(matrix, "shape", None) == (size, size) for matrix in matrices)
        and all(vector.shape in ((size,), (size, 1)) for vector in vectors)
        and all(dtype.kind in "biuf" and dtype.itemsize <= 8 for dtype in dtypes)
        and not (isinstance(A, SparseTensor) and A.stored.features)
    )


def _squares(v: Any) -> Any:
    return [v.r * v.r]


def _subtract_product(v: Any) -> None:
    v.r -= v.q


def solve_in_scipy(
    name: str, A: Any, b: Any, x0: Any, rtol: Any, atol: Any, maxiter: Any, M: Any, callback: Any
) -> tuple[np.ndarray, int]:
    from scipy.sparse import linalg

    A, M = (_as_operator(each) if isinstance(each, SparseTensor) else each for each in (A, M))
    return getattr(linalg, name)(A, b, x0, rtol=rtol, atol=atol, maxiter=maxiter, M=M, callback=callback)


def _as_operator(matrix: Any) -> Any:
    """Importing SciPy's operators takes a tenth of a second, which a Jacobi solve does without."""
    from scipy.sparse import linalg

    from autosparse.scipy.linear_operator import aslinearoperator

    return aslinearoperator(matrix) if _is_sparse(matrix) else linalg.aslinearoperator(matrix)


def _is_sparse(matrix: Any) -> bool:
    return isinstance(matrix, SparseTensor) or sp.issparse(matrix)


def _dtype_of(A: Any) -> np.dtype:
    return np.dtype(np.float64) if isinstance(A, SparseTensor) and A.stored.is_absent else A.dtype


def _diagonal_of(M: Any) -> np.ndarray | None:
    """Return the diagonal of a sparse matrix that has no other nonzero entries."""
    if not _is_sparse(M) or M.nnz > M.shape[0]:
        return None
    M = M.to_scipy() if isinstance(M, SparseTensor) else M
    diagonal = M.diagonal()
    return diagonal if np.count_nonzero(diagonal) == M.count_nonzero() else None
