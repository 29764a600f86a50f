"""The product of two sparse matrices."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from autosparse.api.structure import Structure
from autosparse.dtypes import promote
from autosparse.errors import InputError
from autosparse.hardware.cgroups import memory_limit
from autosparse.matrix.pattern import Pattern
from autosparse.ops import OPERATORS
from autosparse.runtime.arrays import for_kernel
from autosparse.runtime.values import Values
from autosparse.schedule.signature import Signature

Routines = Callable[[Signature, Pattern], Any]  # gives the multiplier, as `Dispatcher.routine` does

SPGEMM = OPERATORS["spgemm"].bind(0)

_MOST_KEPT, _SHARE_OF_MEMORY = 64, 1 / 16

# The latest products' structures, oldest first, each for as long as both of its factors' patterns live.
_kept: dict[tuple[weakref.ref[Pattern], ...], Structure] = {}


def multiply(
    a: Structure, a_values: Values, b: Structure, b_values: Values, routine: Routines | None = None
) -> tuple[Structure, Values]:
    """Multiply, unseen by autograd. Products of the same two patterns share one structure."""
    dtype, in_torch = product_dtype(a, a_values, b, b_values), a_values.in_torch or b_values.in_torch
    multiplier = multiplier_for(a, b, dtype, routine)
    left = in_row_order(a.pattern, a_values, multiplier.dtype)
    is_square = b.pattern is a.pattern and b_values is a_values
    right = left if is_square else in_row_order(b.pattern, b_values, multiplier.dtype)
    key = weakref.ref(a.pattern, _forget), weakref.ref(b.pattern, _forget)
    if c := _kept.pop(key, None):
        values = multiplier.multiply_into(c.pattern, a.pattern, left, b.pattern, right, in_torch)
    else:
        pattern, values, _ = multiplier.multiply(a.pattern, left, b.pattern, right, in_torch)
        c = Structure.of(pattern)
        _make_room(pattern)
    _kept[key] = c
    return c, Values(converted(values, dtype), in_torch)


def multiply_csr(a: Any, b: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the `data`, sorted `indices` and `indptr` of the product of two SciPy CSR matrices.

    The indices are checked, nothing is kept, and the caller owns the result. As in SciPy, it has no zeros.
    """
    left = Structure.of(Pattern.from_csr(a.indptr, a.indices[: a.nnz], a.shape))
    right = left if b is a else Structure.of(Pattern.from_csr(b.indptr, b.indices[: b.nnz], b.shape))
    a_values, b_values = Values(a.data[: a.nnz]), Values(b.data[: b.nnz])
    dtype = product_dtype(left, a_values, right, b_values)
    multiplier = multiplier_for(left, right, dtype)
    pattern, values, has_zero = multiplier.multiply(
        left.pattern,
        in_row_order(left.pattern, a_values, multiplier.dtype),
        right.pattern,
        in_row_order(right.pattern, b_values, multiplier.dtype),
    )
    if not has_zero and dtype == multiplier.dtype:
        return values, pattern.indices, pattern.indptr
    (product := pattern.to_scipy(converted(values, dtype))).eliminate_zeros()
    return product.data, product.indices, product.indptr


def product_dtype(a: Structure, a_values: Values, b: Structure, b_values: Values) -> np.dtype:
    """Check two factors, and return the dtype of their product."""
    require_factors(a.pattern, b.pattern)
    require_numbers_on_host("A", a_values, "spgemm")
    require_numbers_on_host("B", b_values, "spgemm")
    dtypes = [values.dtype for values in (a_values, b_values) if values.dtype is not None]
    return promote(dtypes or [np.dtype(np.float32)])


def require_factors(a: Pattern, b: Pattern) -> None:
    if a.tensor_shape != a.shape or b.tensor_shape != b.shape or a.shape[1] != b.shape[0]:
        raise InputError(
            "a sparse @ sparse product takes matrices of shapes (m, k) and (k, n), "
            f"got {a.tensor_shape} and {b.tensor_shape}"
        )


def require_numbers_on_host(name: str, values: Values, op: str) -> None:
    if values.is_on_gpu:
        raise InputError(f"{op} runs only on the CPU, and the values of {name} are on {values.target}")
    if values.features:
        raise InputError(
            f"{name} must have one number for each entry in {op}, got features {values.features}"
        )


def multiplier_for(a: Structure, b: Structure, dtype: np.dtype, routine: Routines | None = None) -> Any:
    return (routine or a.dispatcher.routine)(_signature(dtype), b.pattern)


def in_row_order(pattern: Pattern, values: Values, dtype: np.dtype) -> np.ndarray:
    return for_kernel(pattern.to_sorted_order(values.on_host(pattern.nnz, dtype)), dtype)


def converted(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if values.dtype == dtype:
        return values
    with np.errstate(over="ignore"):
        return values.astype(dtype)


@functools.cache
def _signature(dtype: np.dtype) -> Signature:
    return Signature.routine(SPGEMM, dtype)


def _forget(dead: weakref.ref[Pattern]) -> None:
    for key in list(_kept):
        if any(factor() is None for factor in key):
            _kept.pop(key, None)


def _make_room(new: Pattern) -> None:
    """Drop the oldest structures that do not fit beside a new one."""
    total = _bytes(new)
    for count, (key, kept) in enumerate(reversed(_kept.copy().items()), 1):
        total += _bytes(kept.pattern)
        if count >= _MOST_KEPT or total > _allowed_bytes():
            _kept.pop(key, None)


def _bytes(pattern: Pattern) -> int:
    return pattern.indptr.nbytes + pattern.indices.nbytes


@functools.cache
def _allowed_bytes() -> float:
    return memory_limit() * _SHARE_OF_MEMORY
