"""SciPy's CSR and CSC arrays, with products that run on autosparse.

>>> A = csr_array(np.eye(2))
>>> A.data *= 2
>>> type(A.T).__name__, (A @ np.ones(2)).tolist()
('csc_array', [2.0, 2.0])
"""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
import scipy.sparse as sp

from autosparse.api.tensor import SparseTensor
from autosparse.scipy.live_matrix import ARRAYS, LiveMatrix
from autosparse.scipy.sparse_products import multiply_sparse


def _array_attribute(name: str) -> Any:
    def get(self: _Accelerated) -> Any:
        return self._live.hand_out(name)

    def set(self: _Accelerated, array: Any) -> None:
        self._live = self._live.having(name, array)

    return property(get, set, doc=f"The format's `{name}` array.")


class _Accelerated:
    """What both classes add to SciPy's. Its `dtype`, `nnz` and `transpose` hand out no array."""

    format: str
    shape: tuple[int, ...]
    _live = LiveMatrix()  # until the first array is set
    indptr, indices, data = map(_array_attribute, ARRAYS)

    def __init__(self, arg1: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(arg1.to_scipy() if isinstance(arg1, SparseTensor) else arg1, *args, **kwargs)  # type: ignore[call-arg]

    @property
    def dtype(self) -> np.dtype:
        return self._live.dtype

    @dtype.setter
    def dtype(self, dtype: Any) -> None:
        self.data = self.data.view(dtype)

    @property
    def nnz(self) -> int:
        return self._live.nnz

    def transpose(self, axes: Any = None, copy: bool = False) -> Any:
        cls = csc_array if self.format == "csr" else csr_array
        if len(self.shape) != 2 or axes is not None or copy:
            other = super().transpose(axes, copy)  # type: ignore[misc]
            return cls(other) if len(self.shape) == 2 else other
        other = cls.__new__(cls)
        other._live, other._shape, other.maxprint = self._live, self.shape[::-1], self.maxprint  # type: ignore[attr-defined]
        return other

    def __matmul__(self, other: Any) -> Any:
        if sp.issparse(other):
            product = multiply_sparse(self, other)
        else:
            product = multiply(self._live, self, False, other)
        return super().__matmul__(other) if product is None else product  # type: ignore[misc]

    def __rmatmul__(self, other: Any) -> Any:
        if sp.issparse(other):  # Python asks a subclass first, but the left operand sets the result's format
            product = multiply_sparse(other, self) if other.format in ("csr", "csc") else None
            return NotImplemented if product is None else product
        product = multiply(self._live, self, True, other.T) if type(other) is np.ndarray else None
        return super().__rmatmul__(other) if product is None else product.T  # type: ignore[misc]

    @property
    def __dict__(self) -> Mapping[str, Any]:  # type: ignore[override]
        """The attributes that SciPy's class would have, for reading."""
        return MappingProxyType(self.__getstate__())

    def __getstate__(self) -> dict[str, Any]:
        """Kernels are machine code for one process, so copies and pickles go without them."""
        state = {name: value for name, value in super().__dict__.items() if name != "_live"}
        return state | {name: getattr(self, name) for name in ARRAYS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)


class csr_array(_Accelerated, sp.csr_array):
    """A `scipy.sparse.csr_array` whose products run on autosparse. It takes the same arguments."""

    __module__ = "autosparse"  # so that pickles name only what is public

    def tocsc(self, copy: bool = False) -> csc_array:
        other = csc_array(super().tocsc(copy))
        other.has_sorted_indices = True
        return other


class csc_array(_Accelerated, sp.csc_array):
    """A `scipy.sparse.csc_array` whose products run on autosparse. It takes the same arguments."""

    __module__ = "autosparse"

    def tocsr(self, copy: bool = False) -> csr_array:
        other = csr_array(super().tocsr(copy))
        other.has_sorted_indices = True
        return other


def multiply(live: LiveMatrix, matrix: Any, transposed: bool, X: Any) -> np.ndarray | None:
    """Return `matrix @ X`, or `matrix.T @ X`, from its arrays. Return None where SciPy should do it."""
    shape = matrix.shape
    if type(X) is not np.ndarray or len(shape) != 2 or not 1 <= X.ndim <= 2:
        return None
    if len(X) != shape[0 if transposed else 1]:
        return None
    if matrix.format == "csc":
        shape, transposed = shape[::-1], not transposed
    if X.ndim == 2 and X.shape[1] == 1:  # which a vector's kernel does best
        product = live.multiply(shape, transposed, X[:, 0])
        return None if product is None else product[:, None]
    return live.multiply(shape, transposed, X)


def tensor_for_solve(A: _Accelerated) -> SparseTensor | None:
    """Return a copy that keeps its kernels between solves. A first solve gets None, as it may be the last."""
    A._live.solves += 1
    if A._live.solves == 1:
        return None
    return A._live.snapshot(A.shape) if A.format == "csr" else A._live.snapshot(A.shape[::-1]).T
