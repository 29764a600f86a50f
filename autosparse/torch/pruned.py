"""The op for a linear layer whose dense weight is masked or mostly zeros.

The weight stays the only source of truth: its packed form is derived again whenever it changes.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from autosparse.concurrency.lazy import cached_property
from autosparse.dispatch.dispatcher import Dispatcher
from autosparse.dispatch.kernel_cache import KernelCache
from autosparse.matrix.pattern import Pattern
from autosparse.ops import OPERATORS
from autosparse.runtime.arrays import as_operand
from autosparse.runtime.values import Values
from autosparse.torch.layer_kernels import MAX_DENSITY
from autosparse.torch.library import define, gradient_of, has_no_gradient
from autosparse.torch.masks import masked
from autosparse.torch.memo import derived


@dataclass
class _Support:
    """The positions at which a weight may be nonzero."""

    cells: Any  # indices into the flattened weight
    dispatcher: Dispatcher

    @classmethod
    def of(cls, dense: Any) -> _Support | None:
        """Return a dense tensor's support, or None if it is too dense for a sparse kernel."""
        if dense.count_nonzero() > MAX_DENSITY * dense.numel():
            return None
        cells = dense.reshape(-1).nonzero()[:, 0]
        row, col = np.divmod(cells.numpy(), max(dense.shape[1], 1))
        return cls(
            cells, Dispatcher(Pattern.from_csr(row.searchsorted(range(len(dense) + 1)), col, dense.shape))
        )


@dataclass
class _Weight:
    """A weight's nonzero values, with kernels for it and for its transpose."""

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
        values = weight.take(support.cells)
        if mask is not None:
            values = values * mask.take(support.cells).to(weight.dtype)
        return [_Weight(support, as_operand("weight", values))]

    return derived("weight", [weight, mask], build, frozen=frozen)[0]


@define(
    "(Tensor X, Tensor weight, Tensor? mask, Tensor? bias, bool transposed, bool frozen) -> Tensor",
    lambda X, weight, mask, bias, transposed, frozen: X.new_empty(
        *X.shape[:-1], weight.shape[1 if transposed else 0]
    ),
)
def pruned_linear(X: Any, weight: Any, mask: Any, bias: Any, transposed: bool, frozen: bool) -> Any:
    """Return `X @ W.T + bias` for the masked weight `W`, or `X @ W + bias` if `transposed`."""
    if (packed := _packed(weight, mask, frozen)) is None:
        dense = masked(weight, mask)
        result = torch.nn.functional.linear(X, dense.T if transposed else dense, bias)
        return result.clone()  # it may be a view
    operands = (X,) if bias is None else (X, bias)
    kernels = packed.backward if transposed else packed.forward
    return kernels.run(OPERATORS["linear"].bind(len(operands)), operands)


@define(
    "(Tensor mask, Tensor U, Tensor V, bool frozen) -> Tensor", lambda mask, U, *more: U.new_empty(mask.shape)
)
def masked_product(mask: Any, U: Any, V: Any, frozen: bool) -> Any:
    """Return `mask * (U.T @ V)`, computed only where the mask is not zero."""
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
    """Return the wanted gradients. Without a mask the zeros get gradients too, as in the dense layer."""
    flat_G, flat_X = G.reshape(-1, G.shape[-1]), X.reshape(-1, X.shape[-1])
    U, V = (flat_X, flat_G) if transposed else (flat_G, flat_X)
    gradients = {
        "X": lambda: pruned_linear(G, weight, mask, None, not transposed, frozen),
        "weight": lambda: U.T @ V if mask is None else masked_product(mask, U, V, frozen),
        "mask": lambda: U.T @ V * weight,
        "bias": lambda: flat_G.sum(0),
    }
    return {name: gradients[name]() for name in wanted}
