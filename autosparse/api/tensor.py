"""The sparse tensor that users hold."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike, DTypeLike

from autosparse import ops
from autosparse.dispatch.sorting import sort_entries
from autosparse.dispatch.structure import Stored, Structure, Valued
from autosparse.dtypes import HALVES, numpy_dtype
from autosparse.errors import InputError, InputTypeError
from autosparse.matrix.features import Features
from autosparse.matrix.io.entries import from_dense, from_scipy, from_sparse_torch
from autosparse.matrix.pattern import Pattern
from autosparse.ops.fill_empty_rows import FillEmptyRows
from autosparse.ops.structural import Launcher, Structural
from autosparse.runtime.arrays import as_numpy
from autosparse.runtime.gpu_arrays import GpuArray, as_array, on_host
from autosparse.runtime.torch_tensors import (
    is_compiling,
    is_torch,
    is_traced,
    numpy_to_torch,
    refuse_gradient,
)
from autosparse.schedule.pin import Pin


class SparseTensor:
    """An immutable sparse tensor that keeps its entries as given: order, duplicates and stored zeros.

    >>> A = SparseTensor.from_coo(([0, 0, 1], [2, 2, 0]), [1.0, 2.0, 5.0], shape=(2, 3))
    >>> (A @ np.array([1.0, 10.0, 100.0])).tolist()
    [300.0, 5.0]
    """

    __array_ufunc__ = None  # makes NumPy leave `X @ A` and `D + A` to this class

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
            pattern, values = from_dense(on_host(dense := as_array("matrix", _detached(matrix))))
            values = dense.upload(values) if isinstance(dense, GpuArray) else values
            values = matrix[matrix != 0] if is_traced(matrix) else values
        self._adopt(Structure(pattern), _own_values(pattern, values), is_torch(matrix), _tracked(values))

    @classmethod
    def from_coo(cls, coords: Any, values: ArrayLike | None = None, *, shape: Sequence[int]) -> SparseTensor:
        """From `(row, col)`, or indices for any number of axes, and each entry's value or features.

        Without values, every entry is one.
        """
        if not hasattr(coords, "__len__") or getattr(coords, "ndim", 2) != 2:
            raise InputError("coords must be a pair (row, col), or an array of shape [axes, entries]")
        coords = [on_host(axis) for axis in coords] if isinstance(coords, tuple | list) else on_host(coords)
        return cls.from_pattern(Pattern.from_coords(coords, shape, sort_entries), values)

    @classmethod
    def from_pattern(cls, pattern: Pattern, values: ArrayLike | None, name: str = "") -> SparseTensor:
        return _tensor(
            Structure(pattern, name=name), _own_values(pattern, values), is_torch(values), _tracked(values)
        )

    def _adopt(
        self, structure: Structure, stored: Stored, in_torch: bool, tracked: Any = None
    ) -> SparseTensor:
        """`tracked` is the values as autograd or a compiler follows them."""
        self.structure, self.stored, self.in_torch, self.tracked = structure, stored, in_torch, tracked
        self.valued = Valued(structure, stored, in_torch)
        self._transpose: Any = lambda: None  # weak from a transpose back, so that the two make no cycle
        return self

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
        return np.dtype(np.float32) if self.stored is None else self.stored.dtype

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
        return tuple(map(_read_only, self.pattern.coords()))

    @property
    def values(self) -> Any:
        """A read-only array or, since torch has none, a copy of values that came from torch or a GPU."""
        if self.tracked is not None:
            return self.tracked.clone()
        if isinstance(self.stored, GpuArray):
            return self.stored.converted(self.dtype, copy=True).owner
        return numpy_to_torch(self._numbers.copy()) if self.in_torch else _read_only(self._numbers.view())

    @property
    def _numbers(self) -> np.ndarray:
        return np.ones(self.nnz, np.float32) if self.stored is None else on_host(self.stored)

    @property
    def T(self) -> SparseTensor:
        """The transpose, with its entries in the same order and no pinned format. It is made once."""
        if (other := self._transpose()) is None:
            other = self.rearranged(ops.transpose.Transpose())
            self._transpose, other._transpose = lambda: other, weakref.ref(self)
        return other

    def to_scipy(self) -> sp.sparray:
        """A copy as sorted CSR, or as COO for other ranks. Half precision becomes float32."""
        if (values := self._numbers).ndim > 1:
            raise InputError(
                f"SciPy holds one number for each entry, but these have features {values.shape[1:]}"
            )
        values = values.astype(np.float32 if self.dtype.name in HALVES else self.dtype)
        if self.shape != self.pattern.shape:
            return sp.coo_array((values, self.pattern.coords()), shape=self.shape)
        return self.pattern.to_scipy(self.pattern.to_sorted_order(values)).copy()

    def with_values(self, values: ArrayLike | None) -> SparseTensor:
        """The same pattern with new values, in the order of `coords`. Kernels and packing are reused."""
        return _tensor(self.structure, _own_values(self.pattern, values), is_torch(values), _tracked(values))

    def astype(self, dtype: DTypeLike) -> SparseTensor:
        if self.tracked is not None:
            return self.with_values(self.tracked.to(getattr(sys.modules["torch"], numpy_dtype(dtype).name)))
        if isinstance(self.stored, GpuArray):
            return _tensor(self.structure, self.stored.converted(numpy_dtype(dtype)), self.in_torch)
        return _tensor(self.structure, self._numbers.astype(numpy_dtype(dtype)), self.in_torch)

    def asformat(self, format: str | None, **options: Any) -> SparseTensor:
        """Pin a format, and any of its knobs, as in `asformat("bsr", block=(4, 4))`. None unpins."""
        return _tensor(
            Structure(self.pattern, Pin.of(format, **options), self.name),
            self.stored,
            self.in_torch,
            self.tracked,
        )

    def call(self, name: str, operands: tuple[Any, ...], out: Any = None, **params: Any) -> Any:
        """A built-in operator, as a torch op if autograd or a compiler is watching."""
        if (result := self.as_torch_op(name, operands, out, params)) is not None:
            return result
        return self.apply(ops.OPERATORS[name].bind(len(operands), **params), operands, out)

    def as_torch_op(self, name: str, operands: tuple[Any, ...], out: Any, params: dict[str, Any]) -> Any:
        """None where nothing is watching, or the operator has no op."""
        if not is_traced(self.tracked, *operands) or not all(
            p is None or isinstance(p, str | float | int) for p in params.values()
        ):
            return None
        from autosparse.torch import routing

        if name not in routing.NAMES:
            return None
        if out is not None:
            raise InputError("out cannot be given where a gradient is needed or a compiler is tracing")
        if (
            not is_compiling()
            and (source := getattr(self.tracked, "source", None))
            and source[0]._version != source[1]
        ):
            raise InputError(
                "A holds a copy of values that have changed since: call with_values again at each step"
            )
        result = routing.call(name, self, operands, params)
        return self.with_values(result) if name in ("sddmm", "softmax") else result

    def refuse_gradient(self, op: ops.Operator) -> None:
        if self.tracked is not None and op.reads_values:
            refuse_gradient("A.values", self.tracked)

    def apply(self, op: ops.Operator, operands: Sequence[Any], out: Any = None) -> Any:
        """Run an operator, and keep its kernel for the next call."""
        self.refuse_gradient(op)
        result = self.valued.run(op, operands, out)
        return self.holding(result) if op.formula.sparse and out is None else result

    def holding(self, result: Any) -> SparseTensor:
        """The same pattern around a kernel's new array, which is not copied."""
        return _tensor(self.structure, as_array("values", result), is_torch(result))

    def rearranged(self, formula: Structural, passes: Launcher | None = None) -> Any:
        """A structural operator's tensor, with its further arrays if it has any."""
        if self.tracked is not None:
            return self._rearranged_with_gradient(formula)
        passes = passes or self.structure.passes(formula.name)
        home = self.stored if isinstance(self.stored, GpuArray) and formula.moves_values else None
        values: Any = on_host(self.stored) if home else self.stored
        pattern, stored, *arrays = formula.run(passes.beside(self.in_torch), self.pattern, values)
        if home:
            tensor = _tensor(Structure(pattern), home.upload(stored), self.in_torch)
            return tensor, *(home.upload(array).owner for array in arrays)
        tensor = _tensor(Structure(pattern), stored, self.in_torch)
        return (tensor, *(map(numpy_to_torch, arrays) if self.in_torch else arrays)) if arrays else tensor

    def _rearranged_with_gradient(self, formula: Structural) -> Any:
        """The entries' numbers take the values' way, and show where each has gone."""
        if not isinstance(formula, FillEmptyRows):
            return self.with_values(None).rearranged(formula).with_values(self.tracked)
        torch, values = sys.modules["torch"], self.tracked
        numbers, empty = self.with_values(torch.arange(self.nnz)).rearranged(FillEmptyRows(self.nnz))
        default = values.new_tensor(formula.default).expand(1, *values.shape[1:])
        return numbers.with_values(torch.cat([values, default])[numbers.values]), empty.to(values.device)

    def __matmul__(self, X: Any) -> Any:
        if (axes := _axes(X)) not in (1, 2):
            raise InputError(f"X must have one or two axes in A @ X, got {axes}: spmm takes more")
        return self.call("spmv" if axes == 1 else "spmm", (X,))

    # It has no __torch_function__: torch.compile would hand that both `A @ X` and `X @ A` as the latter.

    def __rmatmul__(self, X: Any) -> Any:
        if (result := self.as_torch_op("linear", (X,), None, {"transposed": True})) is not None:
            return result
        return (self._pinned_transpose if self.structure.pin.name else self.T).call("linear", (X,))

    @cached_property
    def _pinned_transpose(self) -> SparseTensor:
        return _tensor(
            Structure(self.T.pattern, self.structure.pin), self.stored, self.in_torch, self.tracked
        )

    def plus(self, D: Any, out: Any = None) -> Any:
        if type(D) in (bool, int, float):  # as in NumPy, these take the matrix's dtype where they can
            try:
                D = np.asarray(D, np.result_type(self.dtype, D) if self.dtype.kind != "V" else self.dtype)
            except OverflowError:
                raise InputError(f"D must fit the matrix's {self.dtype}, got {D}") from None
        return self.call("add", (D,), out)

    __add__ = __radd__ = plus

    def __reduce__(self) -> tuple[Any, ...]:
        return _tensor, (self.structure, self.stored, self.in_torch, self.tracked)

    def __repr__(self) -> str:
        features = f" of {self.stored.shape[1:]}" if self.stored is not None and self.stored.ndim > 1 else ""
        pinned = f", pinned to {self.format}" if self.structure.pin.name else ""
        name, shape = f"{self.name!r} " * bool(self.name), "x".join(map(str, self.shape))
        return f"<SparseTensor {name}{shape}, {self.nnz:,} {self.dtype} entries{features}{pinned}>"


def as_tensor(A: Any) -> SparseTensor:
    """Another library's matrix is converted at every call, since its owner may have changed it."""
    return A if isinstance(A, SparseTensor) else SparseTensor(A)


def _tensor(structure: Structure, stored: Stored, in_torch: bool, tracked: Any = None) -> SparseTensor:
    if in_torch:
        import torch  # noqa: F401 (a process that unpickles the tensor may not have it yet)
    return SparseTensor.__new__(SparseTensor)._adopt(structure, stored, in_torch, tracked)


def _tracked(values: Any) -> Any:
    if not is_torch(values) or not is_traced(values):
        return None
    copy = values.clone()
    if not is_compiling() and values.is_leaf:
        copy.source = values, values._version
    return copy


def _detached(values: Any) -> Any:
    return values.detach() if is_torch(values) and values.requires_grad else values


def _own_values(pattern: Pattern, values: ArrayLike | None) -> Stored:
    if values is None or (is_torch(values) and is_compiling()):  # a compiler's tensors have no contents yet
        return None
    array = as_array("values", _detached(values))
    if array.shape[:1] != (pattern.nnz,):
        raise InputError(
            f"values must have shape ({pattern.nnz}, ...), one for each entry; got {array.shape}"
        )
    if isinstance(array, GpuArray):
        return array.converted(array.dtype, copy=True)
    return array.astype(array.dtype.type, order="C")


def _read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


def _axes(X: Any) -> int:
    if isinstance(X, SparseTensor):
        raise InputTypeError("X must be dense: there is no product of two sparse matrices")
    return X.ndim if hasattr(X, "ndim") else as_numpy("X", X).ndim
