"""The gradients of the routines. Each is made of the same functions, and so has a gradient of its own.

They run outside a compiled graph, since their patterns are Python objects.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from autosparse.api import products
from autosparse.api.functions import gsddmm
from autosparse.api.structure import Structure
from autosparse.api.tensor import SparseTensor, tensor_of
from autosparse.api.triangular import triangular_solve
from autosparse.errors import InputError
from autosparse.ops import Operator
from autosparse.runtime.arrays import as_numpy
from autosparse.runtime.call_cache import CallCache
from autosparse.runtime.torch_tensors import is_traced, numpy_to_torch
from autosparse.runtime.values import Values
from autosparse.torch.values import TracedValues


@torch.compiler.disable
def multiply(A: SparseTensor, B: SparseTensor, routine: products.Routines | None) -> SparseTensor:
    dtype = products.product_dtype(A.structure, A.stored, B.structure, B.stored)
    product = _Product(A.structure, B.structure, dtype, routine)
    values = _Contraction.apply(product, 2, _values_of(A, dtype), _values_of(B, dtype))
    return tensor_of(product.c, TracedValues(values) if values.requires_grad else Values.adopting(values))


class _Product:
    """The sum of `a[i, k] * b[k, j] * c[i, j]` over three patterns, where C's is that of `A @ B`.

    Its derivative by the values of C is the product, and those by A's and by B's are the product's gradients.
    """

    c: Structure  # once the product has been made

    def __init__(
        self, a: Structure, b: Structure, dtype: np.dtype, routine: products.Routines | None
    ) -> None:
        self._a, self._b, self._dtype, self._routine = a, b, dtype, routine

    def derivative(self, by: int, first: Values, second: Values) -> Any:
        """Return the derivative by one matrix's values, given the other two's in order."""
        if by == 2:
            self.c, values = products.multiply(self._a, first, self._b, second, self._routine)
            return values.array
        a, b, c = self._a, self._b, self.c
        if by == 1:  # B is the left factor of the transposed product
            b, a, c = (matrix.transposed(keep_pin=False, in_torch=True) for matrix in (a, b, c))
        multiplier = products.multiplier_for(a, b, self._dtype, None if by else self._routine)
        b_values = products.in_row_order(b.pattern, first, multiplier.dtype)
        c_values = products.in_row_order(c.pattern, second, multiplier.dtype)
        values = multiplier.left_gradient(c.pattern, c_values, a.pattern, b.pattern, b_values)
        return products.converted(a.pattern.to_given_order(values), self._dtype)


class _Contraction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, product: _Product, by: int, first: Any, second: Any) -> Any:
        ctx.product, ctx.by = product, by
        ctx.save_for_backward(first, second)
        return numpy_to_torch(product.derivative(by, _plain(first), _plain(second)))

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        given = [tensor.conj() for tensor in ctx.saved_tensors]
        given.insert(ctx.by, gradient)
        inputs = (n for n in range(3) if n != ctx.by)
        gradients = [
            _Contraction.apply(ctx.product, n, *given[:n], *given[n + 1 :]) if is_wanted else None
            for n, is_wanted in zip(inputs, ctx.needs_input_grad[2:], strict=True)
        ]
        return None, None, *gradients


@torch.compiler.disable
def solve(A: SparseTensor, op: Operator, b: Any, out: Any, calls: CallCache | None) -> Any:
    values = A.stored.current() if isinstance(A.stored, TracedValues) else None
    if not is_traced(values, b):
        return (calls or A.solves).run(op, (b,), out)
    if out is not None:
        raise InputError("out cannot be given where a gradient is needed")
    if not isinstance(b, torch.Tensor):
        b = numpy_to_torch(as_numpy("b", b).copy())
    return _Solve.apply(A, op, calls or A.solves, values, b)


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, A: SparseTensor, op: Operator, calls: CallCache, values: Any, b: Any) -> Any:
        x = calls.run(op, (b.detach(),), None)
        ctx.A, ctx.params, ctx.is_complex = A, op.params, b.is_complex()
        ctx.save_for_backward(values, x)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        A, (values, x) = ctx.A, ctx.saved_tensors
        lower, unit_diagonal = ctx.params["lower"], ctx.params["unit_diagonal"]
        transposed = A.T.solve(triangular_solve(not lower, unit_diagonal), gradient.conj(), None)
        by_b, by_values = transposed.conj(), None
        if ctx.needs_input_grad[3]:
            row, column = A.coords
            distance = row - column if lower else column - row
            is_read = torch.from_numpy(distance > 0 if unit_diagonal else distance >= 0)
            by_values = torch.where(is_read, -_dots(A, by_b, x), 0)
            by_values = by_values if values.is_complex() else by_values.real
        return None, None, None, by_values, by_b if ctx.is_complex else by_b.real


def _dots(A: SparseTensor, U: Any, V: Any) -> Any:
    """Return `(U[row] * V[column].conj()).sum()` for each entry."""
    U, V = (side.reshape(len(side), math.prod(side.shape[1:])).resolve_conj() for side in (U, V))
    if not V.is_complex():
        return gsddmm(A, U, V, "dot")
    real, imaginary = (_dots(A, torch.view_as_real(side), torch.view_as_real(V)) for side in (U, -1j * U))
    return torch.complex(real, imaginary)


def _values_of(A: SparseTensor, dtype: np.dtype) -> Any:
    """Return a matrix's values as a tensor of this dtype, which autograd follows if it follows them."""
    stored = A.stored
    values = (
        stored.current() if isinstance(stored, TracedValues) else numpy_to_torch(stored.on_host(A.nnz).copy())
    )
    return values.to(getattr(torch, dtype.name))


def _plain(tensor: Any) -> Values:
    return Values.adopting(tensor.detach().resolve_conj().resolve_neg())
