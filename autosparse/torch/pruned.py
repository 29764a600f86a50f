"""A linear layer on a dense weight that is mostly zeros, or is masked. The weight stays the only source."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from autosparse.dispatch.dispatcher import Dispatcher
from autosparse.dispatch.kernel_cache import KernelCache
from autosparse.matrix.pattern import Pattern
from autosparse.ops import OPERATORS
from autosparse.runtime.arrays import as_operand
from autosparse.runtime.values import Values
from autosparse.torch.library import define, gradient_of, has_no_gradient
from autosparse.torch.memo import derived

MAX_DENSITY = 0.35  # above about this, a dense product is faster


@dataclass
class _Support:
    """Where a weight may not be zero."""

    cells: Any  # in the flattened weight
    dispatcher: Dispatcher

    @classmethod
    def of(cls, dense: Any) -> _Support | None:
        if dense.count_nonzero() > MAX_DENSITY * dense.numel():
            return None
        cells = dense.reshape(-1).nonzero()[:, 0]
        row, col = np.divmod(cells.numpy(), max(dense.shape[1], 1))
        return cls(
            cells, Dispatcher(Pattern.from_csr(row.searchsorted(range(len(dense) + 1)), col, dense.shape))
        )


@dataclass
class _Weight:
    support: _Support
    values: np.ndarray

    @cached_property
    def forward(self) -> KernelCache:
        return KernelCache(self.support.dispatcher, Values(self.values, in_torch=True))

    @cached_property
    def backward(self) -> KernelCache:
        return KernelCache(
            self.support.dispatcher.transposed(in_torch=True), Values(self.values, in_torch=True)
        )


def _support(dense: Any, frozen: bool) -> _Support | None:
    return derived("support", [dense], lambda: [_Support.of(dense)], frozen=frozen)[0]


def _packed(weight: Any, mask: Any, frozen: bool) -> _Weight | None:
    def build() -> list[_Weight | None]:
        if (support := _Support.of(weight) if mask is None else _support(mask, frozen)) is None:
            return [None]
        values = weight.take(support.cells) * (
            1 if mask is None else mask.take(support.cells).to(weight.dtype)
        )
        return [_Weight(support, as_operand("weight", values))]

    return derived("weight", [weight, mask], build, frozen=frozen)[0]


def masked(weight: Any, mask: Any) -> Any:
    return weight if mask is None else weight * mask.to(weight.dtype)


@define(
    "(Tensor X, Tensor weight, Tensor? mask, Tensor? bias, bool transposed, bool frozen) -> Tensor",
    lambda X, weight, mask, bias, transposed, frozen: X.new_empty(
        *X.shape[:-1], weight.shape[int(transposed)]
    ),
)
def pruned_linear(X: Any, weight: Any, mask: Any, bias: Any, transposed: bool, frozen: bool) -> Any:
    if (packed := _packed(weight, mask, frozen)) is None:
        dense = masked(weight, mask)
        return torch.nn.functional.linear(
            X, dense.T if transposed else dense, bias
        ).clone()  # it may be a view
    operands = (X,) if bias is None else (X, bias)
    return (packed.backward if transposed else packed.forward).run(
        OPERATORS["linear"].bind(len(operands)), operands
    )


@define(
    "(Tensor mask, Tensor U, Tensor V, bool frozen) -> Tensor", lambda mask, U, *more: U.new_empty(mask.shape)
)
def masked_product(mask: Any, U: Any, V: Any, frozen: bool) -> Any:
    """`mask * (U.T @ V)`"""
    if (support := _support(mask, frozen)) is None:
        return masked(U.T @ V, mask)
    dots = KernelCache(support.dispatcher, Values()).run(
        OPERATORS["gsddmm"].bind(2, message="dot"), (U.T.contiguous(), V.T.contiguous())
    )
    return U.new_zeros(mask.shape).put_(support.cells, dots * mask.take(support.cells).to(dots.dtype))


has_no_gradient(masked_product)


@gradient_of(pruned_linear)
def _pruned_linear(
    wanted: set[str], G: Any, X: Any, weight: Any, mask: Any, bias: Any, transposed: bool, frozen: bool
) -> dict[str, Any]:
    """Without a mask the zeros get gradients too, as they do in the dense layer."""
    sides = G.reshape(-1, G.shape[-1]), X.reshape(-1, X.shape[-1])
    U, V = sides[:: -1 if transposed else 1]
    gradients = {
        "X": lambda: pruned_linear(G, weight, mask, None, not transposed, frozen),
        "weight": lambda: U.T @ V if mask is None else masked_product(mask, U, V, frozen),
        "mask": lambda: U.T @ V * weight,
        "bias": lambda: sides[0].sum(0),
    }
    return {name: gradients[name]() for name in wanted}
