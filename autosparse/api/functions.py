"""The operators as functions. Each keeps its kernel on A.

That is the logged best, or else the default until the calls made, or `expected_calls`, repay a predicted one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from autosparse.api.segments import reduce_segments
from autosparse.api.tensor import SparseTensor, as_tensor
from autosparse.api.triangular import triangular_solve
from autosparse.dispatch.choice import checked_calls
from autosparse.errors import InputTypeError
from autosparse.ops import OPERATORS, registry
from autosparse.ops.fill_empty_rows import FillEmptyRows
from autosparse.ops.formulas import Formula
from autosparse.ops.gspmm import Function
from autosparse.ops.reshape import Reshape
from autosparse.ops.terms import Operand
from autosparse.ops.transpose import Transpose
from autosparse.runtime.gpu_arrays import as_array, on_host
from autosparse.runtime.torch_tensors import is_compiling

_SUM, _MEAN, _SQRT_N = (OPERATORS[f"segment_{name}"].bind(1) for name in ("sum", "mean", "sqrt_n"))


def spmv(A: Any, x: Any, *, out: Any = None, expected_calls: float | None = None) -> Any:
    """Return `A @ x` for a dense vector."""
    return _matrix(A, expected_calls).call(OPERATORS["spmv"], (x,), out)


def spmm(A: Any, X: Any, *, out: Any = None, expected_calls: float | None = None) -> Any:
    """Return `A @ X` for a dense X with any feature axes after its first."""
    return _matrix(A, expected_calls).call(OPERATORS["spmm"], (X,), out)


def spgemm(A: Any, B: Any) -> SparseTensor:
    """Return `A @ B` for a sparse B. The result's pattern is kept for other values on the same two patterns.

    >>> spgemm([[1, 2], [0, 3]], [[0, 1], [0, 5]]).to_scipy().toarray().tolist()
    [[0, 11], [0, 15]]
    """
    left = as_tensor(A)
    return left.times(left if B is A else as_tensor(B))


def solve_triangular(
    A: Any, b: Any, lower: bool = True, unit_diagonal: bool = False, *, out: Any = None
) -> Any:
    """Return the x for which `T @ x` is b, where T is A's lower or upper triangle. b may be several columns.

    >>> solve_triangular([[2.0, 0.0], [1.0, 4.0]], [2.0, 9.0]).tolist()
    [1.0, 2.0]
    """
    return as_tensor(A).solve(triangular_solve(lower, unit_diagonal), b, out)


def linear(
    X: Any,
    A: Any,
    bias: Any = None,
    *,
    relu: bool = False,
    out: Any = None,
    expected_calls: float | None = None,
) -> Any:
    """Return `X @ A.T + bias` for X of shape [..., columns], followed by a ReLU if `relu`."""
    operands = (X,) if bias is None else (X, bias)
    return _matrix(A, expected_calls).call(OPERATORS["linear"], operands, out, relu=relu)


def gspmm(
    A: Any,
    X: Any,
    E: Any = None,
    message: str | Function = "mul",
    reduce: str | Function = "sum",
    *,
    identity: float | None = None,
    empty: float | None = None,
    out: Any = None,
    expected_calls: float | None = None,
) -> Any:
    """Row `i` reduces `message(X[j], E[e])` over its entries, or is `empty` or 0. E defaults to A's values.

    >>> gspmm([[1.0, 2.0], [0.0, 0.0]], [5.0, 1.0], reduce="max").tolist()
    [5.0, 0.0]
    """
    operands = (X,) if E is None else (X, E)
    return _matrix(A, expected_calls).call(
        OPERATORS["gspmm"], operands, out, message=message, reduce=reduce, identity=identity, empty=empty
    )


def sddmm(A: Any, U: Any, V: Any, *, expected_calls: float | None = None) -> SparseTensor:
    """Entry (i, j) is `a_ij * dot(U[i], V[j])`. Any middle axes become the values' features."""
    return _matrix(A, expected_calls).call(OPERATORS["sddmm"], (U, V))


def gsddmm(
    A: Any,
    U: Any,
    V: Any,
    message: str | Function = "add",
    *,
    out: Any = None,
    expected_calls: float | None = None,
) -> Any:
    """Return `message(U[i], V[j])` for each entry, as a dense array in the order of `coords`."""
    return _matrix(A, expected_calls).call(OPERATORS["gsddmm"], (U, V), out, message=message)


def softmax(A: Any, *, expected_calls: float | None = None) -> SparseTensor:
    """Over each row's stored entries, and for each of their features alone."""
    return _matrix(A, expected_calls).call(OPERATORS["softmax"], ())


def attention(
    A: Any,
    Q: Any,
    K: Any,
    V: Any,
    scale: float | None = None,
    *,
    out: Any = None,
    expected_calls: float | None = None,
) -> Any:
    """Row `i` attends to the columns of its entries. Operands are [n, d] or [n, heads, d]."""
    return _matrix(A, expected_calls).call(OPERATORS["attention"], (Q, K, V), out, scale=scale)


def add(D: Any, A: Any, *, out: Any = None) -> Any:
    """Return `D + A`, as a dense array. D is broadcast against A."""
    return as_tensor(A).plus(D, out, OPERATORS["add"])


def transpose(A: Any) -> SparseTensor:
    """Return the transpose. Unlike `A.T`, it is made anew at each call."""
    return as_tensor(A).rearranged(Transpose())


def reshape(A: Any, shape: Any) -> SparseTensor:
    """Return the same row-major positions in a shape of any rank, where one side may be -1."""
    return as_tensor(A).rearranged(Reshape(shape))


def fill_empty_rows(A: Any, default: Any) -> tuple[SparseTensor, Any]:
    """Return A with `default` in column 0 of each empty row, and which rows those were."""
    return as_tensor(A).rearranged(FillEmptyRows(on_host(as_array("default", default))))


def segment_sum(data: Any, indices: Any, segment_ids: Any, num_segments: int | None = None) -> Any:
    """Row `s` sums `data[indices[k]]` wherever the sorted `segment_ids[k]` is `s`.

    >>> segment_sum([1, 2, 4], [0, 2, 2], [0, 0, 2], 4).tolist()
    [5, 0, 4, 0]
    """
    return reduce_segments(_SUM, data, indices, segment_ids, num_segments)


def segment_mean(data: Any, indices: Any, segment_ids: Any, num_segments: int | None = None) -> Any:
    """Return `segment_sum` divided by each segment's count."""
    return reduce_segments(_MEAN, data, indices, segment_ids, num_segments)


def segment_sqrt_n(data: Any, indices: Any, segment_ids: Any, num_segments: int | None = None) -> Any:
    """Return `segment_sum` divided by the square root of each segment's count."""
    return reduce_segments(_SQRT_N, data, indices, segment_ids, num_segments)


def operator(*operands: Operand, space: registry.Space = None) -> Callable[[Callable[..., Formula]], Any]:
    """Register a function from these operands to a formula as the operator of its name.

    It becomes a function of the matrix, the operands' arrays and its own parameters. `space` is the
    operator's search space, as a TOML file or as a dict of the same shape.
    """
    if not all(isinstance(operand, Operand) for operand in operands):
        raise InputTypeError("operator takes what at_row, at_column and at_entry return")

    def register(function: Callable[..., Formula]) -> Callable[..., Any]:
        return function_of(registry.operator(*operands, space=space)(function))

    return register


def function_of(definition: registry.Definition) -> Callable[..., Any]:
    """Return an operator as a function of the matrix, the operands' arrays and its own parameters."""

    @functools.wraps(definition.function, updated=())
    def call(A: Any, *arrays: Any, out: Any = None, **params: Any) -> Any:
        return as_tensor(A).call(definition, arrays, out, **params)

    return call


def _matrix(A: Any, expected_calls: float | None) -> SparseTensor:
    """Another library's matrix is converted for each call, so no packing of it is ever repaid."""
    if expected_calls is not None and not is_compiling():
        calls = checked_calls(expected_calls)
        if isinstance(A, SparseTensor):
            A.structure.dispatcher.expect(calls)
    return as_tensor(A)
