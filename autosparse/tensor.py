"""The sparse matrix that users hold."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike, DTypeLike

from autosparse import dispatch
from autosparse.errors import InputError, InputTypeError
from autosparse.features import Features
from autosparse.io.entries import from_dense, from_scipy, from_sparse_torch
from autosparse.pattern import Pattern
from autosparse.runtime.arrays import as_numpy
from autosparse.runtime.kernel import Kernel
from autosparse.runtime.torch_tensors import is_torch
from autosparse.schedule.pin import Pin
from autosparse.workload import Workload, numpy_dtype

_Call = tuple[str, tuple[int, ...], np.dtype]  # operator, feature shape, dtype


class SparseTensor:
    """An immutable sparse matrix that keeps its entries as given: order, duplicates and stored zeros.

    >>> A = SparseTensor.from_coo(([0, 0, 1], [2, 2, 0]), [1.0, 2.0, 5.0], shape=(2, 3))
    >>> (A @ np.array([1.0, 10.0, 100.0])).tolist()
    [300.0, 5.0]
    """

    __array_ufunc__ = None  # makes NumPy leave `X @ A` to this class

    def __init__(self, matrix: Any) -> None:
        """Copy a SciPy or torch sparse matrix, or the nonzero elements of a dense array."""
        if isinstance(matrix, SparseTensor):
            vars(self).update(vars(matrix))
            return
        if sp.issparse(matrix):
            pattern, values = from_scipy(matrix)
        elif is_torch(matrix) and "sparse" in str(matrix.layout):
            pattern, values = from_sparse_torch(matrix)
        else:
            pattern, values = from_dense(as_numpy("matrix", matrix))
        self._adopt(pattern, _own_values(pattern, values), Pin(), "")

    @classmethod
    def from_coo(
        cls, coords: Any, values: ArrayLike | None = None, *, shape: tuple[int, int]
    ) -> SparseTensor:
        """From `(row, col)` and a value for each entry. Without values, every entry is one."""
        try:
            row, col = coords
        except (TypeError, ValueError):
            raise InputError("coords must be a pair (row, col), or an array of shape [2, entries]") from None
        return cls.from_pattern(Pattern.from_coo(row, col, shape), values)

    @classmethod
    def from_pattern(cls, pattern: Pattern, values: ArrayLike | None, name: str = "") -> SparseTensor:
        return cls.__new__(cls)._adopt(pattern, _own_values(pattern, values), Pin(), name)

    def _adopt(self, pattern: Pattern, sorted_values: np.ndarray | None, pin: Pin, name: str) -> SparseTensor:
        self.pattern, self._stored, self.pin, self.name = pattern, sorted_values, pin, name
        self._recipes: dict[_Call, dispatch.Recipe] = {}  # shared with tensors that differ only in values
        self._kernels: dict[_Call, Kernel] = {}
        return self

    @property
    def shape(self) -> tuple[int, int]:
        return self.pattern.shape

    @property
    def nnz(self) -> int:
        return self.pattern.nnz

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32) if self._stored is None else self._stored.dtype

    @property
    def format(self) -> str:
        """The pinned format, or else "csr", in which the entries are held."""
        return self.pin.name or "csr"

    @cached_property
    def features(self) -> Features:
        return Features.of(self.pattern)

    @property
    def coords(self) -> tuple[np.ndarray, np.ndarray]:
        row, col = self.pattern.coords()
        return _read_only(row), _read_only(col)

    @property
    def values(self) -> np.ndarray:
        return _read_only(self.pattern.to_given_order(self.sorted_values).view())

    @property
    def sorted_values(self) -> np.ndarray:
        """The values by row and then column, as kernels take them."""
        return np.ones(self.nnz, np.float32) if self._stored is None else self._stored

    @cached_property
    def T(self) -> SparseTensor:
        """The transpose, with its entries in the same order and no pinned format."""
        values = None if self._stored is None else self.values
        return SparseTensor.from_coo(
            self.pattern.coords()[::-1], values, shape=(self.shape[1], self.shape[0])
        )

    def to_scipy(self) -> sp.csr_array:
        """A copy, sorted by row and then column. SciPy has no float16, so that becomes float32."""
        dtype = np.float32 if self.dtype == np.float16 else self.dtype
        return self.pattern.to_scipy(self.sorted_values.astype(dtype, copy=False)).copy()

    def with_values(self, values: ArrayLike | None) -> SparseTensor:
        """The same pattern with new values, in the order of `coords`. Kernels and packing are reused."""
        other = SparseTensor.__new__(SparseTensor)
        other._adopt(self.pattern, _own_values(self.pattern, values), self.pin, self.name)
        other._recipes = self._recipes
        return other

    def astype(self, dtype: DTypeLike) -> SparseTensor:
        return self.with_values(self.values.astype(numpy_dtype(dtype)))

    def asformat(self, format: str | None, **options: Any) -> SparseTensor:
        """Pin a format, and any of its knobs, as in `asformat("bsr", block=(4, 4))`. None unpins."""
        return _restore(self.pattern, self._stored, Pin.of(format, **options), self.name)

    def result_dtype(self, dense: np.dtype) -> np.dtype:
        """The dtype of a product with a dense operand: NumPy's promotion, but never an integer."""
        promoted = (
            dense if self._stored is None and dense.kind == "f" else np.promote_types(self.dtype, dense)
        )
        return np.dtype(promoted.name) if promoted.kind in "fc" else np.dtype(np.float64)

    def apply(self, op: str, X: Any, axes: int, out: Any = None) -> Any:
        """Run an operator on a dense operand with so many axes, and keep its kernel for the next call."""
        dense = X if type(X) is np.ndarray else as_numpy("X", X)
        if dense.ndim != axes or dense.shape[0] != self.pattern.shape[1]:
            wanted = f"({self.shape[1]},{' width' if axes == 2 else ''})"
            raise InputError(
                f"X must have shape {wanted} for {op} with a {self.shape} matrix, got {dense.shape}"
            )
        call = (op, dense.shape[1:], dense.dtype)
        kernel = self._kernels.get(call) or self._prepare(call)
        if dense.dtype != np.float16 or self.result_dtype(dense.dtype) != np.float16 or out is not None:
            return kernel(X, out)
        return kernel(X).half() if is_torch(X) else kernel(X).astype(np.float16)

    def keep(self, recipe: dispatch.Recipe) -> None:
        """Use this recipe for the operator calls that it fits."""
        workload = recipe.plan.workload
        self._recipes[workload.op.name, workload.feature_shape, workload.dtype] = recipe
        self._kernels.clear()

    def _prepare(self, call: _Call) -> Kernel:
        op, features, dense_dtype = call
        dtype = np.promote_types(self.result_dtype(dense_dtype), np.float32)
        if (op, features, dtype) not in self._recipes:
            workload = Workload.of(op, self.pattern, dtype=dtype, width=features[0] if features else None)
            self._recipes[op, features, dtype] = dispatch.choose(workload, self.pin, None)
        kernel = self._kernels[call] = self._recipes[op, features, dtype].kernel(self.sorted_values)
        return kernel

    def __matmul__(self, X: Any) -> Any:
        return self.apply("spmv", X, 1) if _axes(X) == 1 else self.apply("spmm", X, 2)

    def __rmatmul__(self, X: Any) -> Any:
        dense = as_numpy("X", X)
        if dense.ndim not in (1, 2) or dense.shape[-1] != self.shape[0]:
            raise InputError(f"X must have shape (n, {self.shape[0]}) for X @ A, got {dense.shape}")
        return self.T @ X if dense.ndim == 1 else (self.T @ (X.T if is_torch(X) else dense.T)).T

    def __reduce__(self) -> tuple[Any, ...]:
        """Kernels are machine code for one process, so copies and pickles go without them."""
        return _restore, (self.pattern, self._stored, self.pin, self.name)

    def __repr__(self) -> str:
        pinned = f", pinned to {self.pin.name}" if self.pin.name else ""
        return f"<SparseTensor {self.shape[0]}x{self.shape[1]}, {self.nnz:,} {self.dtype} entries{pinned}>"


def _restore(pattern: Pattern, sorted_values: np.ndarray | None, pin: Pin, name: str) -> SparseTensor:
    stored = None if sorted_values is None else _read_only(sorted_values)
    return SparseTensor.__new__(SparseTensor)._adopt(pattern, stored, pin, name)


def _own_values(pattern: Pattern, values: ArrayLike | None) -> np.ndarray | None:
    if values is None:
        return None
    array = as_numpy("values", values)
    if array.shape != (pattern.nnz,):
        raise InputError(f"values must have shape ({pattern.nnz},), one for each entry; got {array.shape}")
    return _read_only(pattern.to_sorted_order(array).astype(array.dtype.name, copy=pattern.order is None))


def _read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


def _axes(X: Any) -> int:
    if isinstance(X, SparseTensor):
        raise InputTypeError("X must be dense: there is no product of two sparse matrices")
    return X.ndim if hasattr(X, "ndim") else as_numpy("X", X).ndim
