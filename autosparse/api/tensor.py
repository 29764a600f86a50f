"""The sparse tensor that users hold.

>>> A = SparseTensor.from_coo(([0, 0, 1], [2, 2, 0]), [1.0, 2.0, 5.0], shape=(2, 3))
>>> (A @ np.array([1.0, 10.0, 100.0])).tolist()
[300.0, 5.0]
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike, DTypeLike

from autosparse.api import products
from autosparse.api.structure import Structure
from autosparse.api.tracing import torch_routing
from autosparse.api.triangular import solve_calls
from autosparse.concurrency.lazy import cached_property
from autosparse.dispatch.kernel_cache import KernelCache
from autosparse.dispatch.sorting import sort_entries
from autosparse.dtypes import HALVES, numpy_dtype
from autosparse.errors import InputError, InputTypeError
from autosparse.matrix.entries import from_dense, from_scipy, from_sparse_torch
from autosparse.matrix.features import Features
from autosparse.matrix.pattern import Pattern
from autosparse.ops import OPERATORS, Operator
from autosparse.ops.registry import Definition
from autosparse.ops.structural import Launcher, Structural
from autosparse.runtime.arrays import as_numpy
from autosparse.runtime.call_cache import CallCache
from autosparse.runtime.gpu_arrays import as_array, on_gpu, on_host
from autosparse.runtime.gpu_sorting import pattern_from_gpu
from autosparse.runtime.torch_tensors import is_compiling, is_sparse_torch, is_torch, is_traced
from autosparse.runtime.values import Values
from autosparse.schedule.pin import Pin

_RIGHT, _LEFT = "the right operand of @", "the left operand of @"
_TIMES_VECTOR = OPERATORS["spmv"].bind(1).written_as("a sparse @ dense product", _RIGHT)
_TIMES_MATRIX = OPERATORS["spmm"].bind(1).written_as("a sparse @ dense product", _RIGHT)
_FROM_THE_LEFT = OPERATORS["linear"].bind(1).written_as("a dense @ sparse product", _LEFT)
_PLUS = OPERATORS["add"].bind(1).written_as("a dense + sparse sum", "the other operand of +")


class SparseTensor:
    """An immutable pattern with values. It keeps entries as given: order, duplicates and stored zeros."""

    __module__ = "autosparse"  # so that pickles name only what is public
    __array_ufunc__ = None  # makes NumPy leave `X @ A` and `D + A` to this class

    def __init__(self, matrix: Any) -> None:
        """Copy a SciPy or torch sparse matrix, or the nonzero elements of a dense array."""
        if isinstance(matrix, SparseTensor):
            self._hold(matrix.structure, matrix.stored)
            return
        if sp.issparse(matrix):
            pattern, values = from_scipy(matrix)
        elif is_sparse_torch(matrix):
            pattern, values = from_sparse_torch(matrix)
        elif is_torch(matrix) or on_gpu(matrix):
            pattern = from_dense(as_numpy("matrix", on_host(matrix != 0))).pattern
            values = matrix[matrix != 0]
        else:
            pattern, values = from_dense(as_numpy("matrix", matrix))
        self._hold(Structure.of(pattern), _copy_of(values, pattern.nnz, source=matrix))

    @classmethod
    def from_coo(
        cls, coords: Any, values: ArrayLike | None = None, *, shape: Sequence[int], name: str = ""
    ) -> SparseTensor:
        """Make a tensor from `(row, col)`, or indices for any number of axes, and each entry's value.

        Values may have feature axes. Without values, every entry is one. The log shows `name` for it.
        """
        if not hasattr(coords, "__len__") or getattr(coords, "ndim", 2) != 2:
            raise InputError("coords must be a pair (row, col), or an array of shape [axes, entries]")
        if pattern := pattern_from_gpu(coords, shape):
            return cls.from_pattern(pattern, values, name)
        coords = [on_host(axis) for axis in coords] if isinstance(coords, tuple | list) else on_host(coords)
        return cls.from_pattern(Pattern.from_coords(coords, shape, sort_entries), values, name)

    @classmethod
    def from_pattern(cls, pattern: Pattern, values: ArrayLike | None, name: str = "") -> SparseTensor:
        return tensor_of(Structure.of(pattern, name=name), _copy_of(values, pattern.nnz))

    def _hold(self, structure: Structure, stored: Values) -> None:
        self.structure, self.stored = structure, stored
        self._transpose: Callable[[], SparseTensor | None] | None = None

    @property
    def pattern(self) -> Pattern:
        return self.structure.pattern

    @property
    def name(self) -> str:
        return self.structure.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pattern.tensor_shape

    @property
    def nnz(self) -> int:
        return self.pattern.nnz

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32) if (dtype := self.stored.dtype) is None else dtype

    @property
    def format(self) -> str:
        """The pinned format, or else "csr", in which the entries are held."""
        return self.structure.pin.name or "csr"

    @cached_property
    def features(self) -> Features:
        self.pattern.require_matrix("features")
        return Features.of(self.pattern)

    @property
    def coords(self) -> tuple[np.ndarray, ...]:
        coords = self.pattern.coords()
        for axis in coords:
            axis.flags.writeable = False
        return coords

    @property
    def values(self) -> Any:
        """A read-only array or, since torch has none, a copy of values that came from torch or a GPU."""
        return self.stored.for_caller(self.nnz)

    @property
    def T(self) -> SparseTensor:
        """The transpose, with its entries in the same order and no pinned format. It is made once."""
        if is_compiling():
            return self._transposed(keep_pin=False)
        if (other := self._transpose and self._transpose()) is None:
            other = self._transposed(keep_pin=False)
            self._transpose, other._transpose = lambda: other, weakref.ref(self)  # so there is no cycle
        return other

    def to_scipy(self) -> sp.sparray:
        """Return a copy as sorted CSR, or as COO for other ranks. Half precision becomes float32."""
        if features := self.stored.features:
            raise InputError(f"SciPy holds one number for each entry, but these have features {features}")
        values = self.stored.on_host(self.nnz).astype(np.float32 if self.dtype.name in HALVES else self.dtype)
        if self.shape != self.pattern.shape:
            return sp.coo_array((values, self.pattern.coords()), shape=self.shape)
        return self.pattern.to_scipy(self.pattern.to_sorted_order(values)).copy()

    def with_values(self, values: Any, *, copy: bool = True) -> SparseTensor:
        """Return the same pattern with new values. Kernels and packing are reused.

        They are an array in the order of `coords`, or a sparse matrix of the same pattern in any order.
        With `copy=False` an array may be shared, and must not be changed while the result is in use.
        """
        if is_sparse(values):
            other = as_tensor(values)
            return tensor_of(self.structure, other.stored.take(self.pattern.entries_in(other.pattern)))
        if is_compiling() or is_traced(values):
            return tensor_of(self.structure, _copy_of(values, self.nnz))
        new_values = self.structure.dispatcher.new_values
        hold = (new_values and new_values.copy_of) if copy else _shared
        return tensor_of(self.structure, Values.copy_of(values, self.nnz, hold))

    def astype(self, dtype: DTypeLike) -> SparseTensor:
        return tensor_of(self.structure, self.stored.astype(numpy_dtype(dtype), self.nnz))

    def asformat(self, format: str | None, **options: Any) -> SparseTensor:
        """Pin a format, and any of its knobs, as in `asformat("bsr", block=(4, 4))`. None unpins."""
        return tensor_of(Structure.of(self.pattern, Pin.of(format, **options), self.name), self.stored)

    @cached_property
    def kernels(self) -> KernelCache:
        return KernelCache(self.structure.dispatcher, self.stored)

    def call(
        self, op: Definition | Operator, operands: Sequence[Any], out: Any = None, /, **params: Any
    ) -> Any:
        """Run an operator, and keep its kernel for the next call."""
        if self.stored.tensor is not None or is_traced(*operands):
            return torch_routing().call(self, op, operands, out, params)
        return self.run(self.kernels, op.bind(len(operands), **params), operands, out)

    def run(self, kernels: KernelCache | CallCache, op: Operator, operands: Sequence[Any], out: Any) -> Any:
        """Run a kernel on this matrix, unseen by autograd."""
        result = kernels.run(op, operands, out)
        return (
            tensor_of(self.structure, Values.adopting(result))
            if op.formula.sparse and out is None
            else result
        )

    def rearranged(self, formula: Structural, passes: Launcher | None = None) -> Any:
        """Run an operator that moves entries. Return its tensor, with its further arrays if it has any."""
        passes = (passes or self.structure.dispatcher.passes(formula.name)).beside(self.stored.in_torch)
        if not formula.moves_values:
            return tensor_of(Structure.of(formula.run(passes, self.pattern, None)[0]), self.stored)
        pattern, values, *arrays = self.stored.moved_by(formula, passes, self.pattern)
        return tensor_of(Structure.of(pattern), values), *arrays

    def times(self, B: SparseTensor, routine: products.Routines | None = None) -> SparseTensor:
        """Return the product with a sparse matrix. By default the dispatcher chooses its `routine`."""
        if self.stored.tensor is not None or B.stored.tensor is not None or is_compiling():
            return torch_routing().multiply(self, B, routine)
        return tensor_of(*products.multiply(self.structure, self.stored, B.structure, B.stored, routine))

    def solve(self, op: Operator, b: Any, out: Any, calls: CallCache | None = None) -> Any:
        """Run a triangular solve, by default with the solver that the dispatcher chooses."""
        if self.stored.tensor is not None or is_traced(b):
            return torch_routing().solve(self, op, b, out, calls)
        return (calls or self.solves).run(op, (b,), out)

    @cached_property
    def solves(self) -> CallCache:
        dispatcher = self.structure.dispatcher
        dispatcher.caches.add(calls := solve_calls(self.pattern, self.stored, dispatcher.routine))
        return calls

    def __matmul__(self, X: Any) -> Any:
        if type(X) is not np.ndarray and is_sparse(X):
            return self.times(as_tensor(X))
        axes = getattr(X, "ndim", None)
        if axes is None:
            axes = as_numpy(_RIGHT, X).ndim
        if axes not in (1, 2):
            raise InputError(f"{_RIGHT} must have one or two axes, got {axes}: spmm takes more")
        return self.call(_TIMES_VECTOR if axes == 1 else _TIMES_MATRIX, (X,))

    # It has no __torch_function__: torch.compile would hand that both `A @ X` and `X @ A` as the latter.

    def __rmatmul__(self, X: Any) -> Any:
        if type(X) is not np.ndarray and is_sparse(X):
            return as_tensor(X).times(self)
        if not self.structure.pin.name:
            other = self.T
        else:
            other = self._transposed(keep_pin=True) if is_compiling() else self._pinned_transpose
        if not (self.stored.is_complex or _is_complex(X)):
            return other.call(_FROM_THE_LEFT, (X,))
        X = X if hasattr(X, "swapaxes") else as_numpy(_LEFT, X)  # `linear` has no complex kernels
        _FROM_THE_LEFT.features(other.pattern.size, {"X": tuple(X.shape)})
        return other.call(_TIMES_VECTOR if X.ndim == 1 else _TIMES_MATRIX, (X.swapaxes(0, -1),)).swapaxes(
            0, -1
        )

    def __add__(self, D: Any) -> Any:
        if isinstance(D, SparseTensor):
            raise InputTypeError("one operand of + must be dense, got two SparseTensors")
        return self.plus(D, None, _PLUS)

    __radd__ = __add__

    def plus(self, D: Any, out: Any, op: Definition | Operator) -> Any:
        if type(D) in (bool, int, float):  # as in NumPy, these take the matrix's dtype where they can
            try:
                D = np.asarray(D, np.result_type(self.dtype, D) if self.dtype.kind != "V" else self.dtype)
            except OverflowError:
                label = op.operands[0].label
                raise InputError(f"{label} must fit the matrix's {self.dtype}, got {D}") from None
        return self.call(op, (D,), out)

    @cached_property
    def _pinned_transpose(self) -> SparseTensor:
        return self._transposed(keep_pin=True)

    def _transposed(self, keep_pin: bool) -> SparseTensor:
        if is_compiling():
            return tensor_of(torch_routing().transposed(self.structure, keep_pin), self.stored)
        return tensor_of(self.structure.transposed(keep_pin, self.stored.in_torch), self.stored)

    def __reduce__(self) -> tuple[Any, ...]:
        """Kernels are machine code for one process, so copies and pickles go without them."""
        if (pin := self.structure.pin).name:
            return methodcaller("asformat", pin.name, **pin.knobs), (self.asformat(None),)
        values = None if self.stored.is_absent else self.values
        return partial(SparseTensor.from_coo, shape=self.shape, name=self.name), (self.coords, values)

    def __repr__(self) -> str:
        name = f"{self.name!r} " if self.name else ""
        features = f" of {self.stored.features}" if self.stored.features else ""
        pinned = f", pinned to {self.format}" if self.structure.pin.name else ""
        shape = "x".join(map(str, self.shape))
        return f"<SparseTensor {name}{shape}, {self.nnz:,} {self.dtype} entries{features}{pinned}>"


def is_sparse(A: Any) -> bool:
    return isinstance(A, SparseTensor) or (is_sparse_torch(A) if is_torch(A) else sp.issparse(A))


def as_tensor(A: Any) -> SparseTensor:
    """Another library's matrix is converted at every call, since its owner may have changed it."""
    return A if isinstance(A, SparseTensor) else SparseTensor(A)


def tensor_of(structure: Structure, stored: Values) -> SparseTensor:
    """Return a tensor around these, which are neither checked nor copied."""
    tensor = SparseTensor.__new__(SparseTensor)
    tensor._hold(structure, stored)
    return tensor


def _copy_of(values: Any, nnz: int, source: Any = None) -> Values:
    """Copy a caller's values. `source` is the matrix that they were taken from, if any."""
    if is_traced(values):
        return torch_routing().traced_copy(values, nnz, values if source is None else source)
    return Values.copy_of(values, nnz)


def _shared(array: np.ndarray, in_torch: bool) -> Values:
    return Values(np.require(array, requirements=["C", "A"]).view(), in_torch)


def _is_complex(X: Any) -> bool:
    if type(X) is np.ndarray:
        return X.dtype.kind == "c"
    return X.is_complex() if is_torch(X) else as_array(_LEFT, X).dtype.kind == "c"
