"""Aggregating the sources' rows times the edges' weights, with the steps that follow that in a layer."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from autosparse.dispatch.usage import USES
from autosparse.ops import OPERATORS
from autosparse.ops.derived import operator_for
from autosparse.ops.formulas import Reduction
from autosparse.ops.gspmm import gspmm
from autosparse.ops.terms import VALUE, Operand, at_column
from autosparse.torch.memo import derived, seal
from autosparse.torch.message_passing import unsorted
from autosparse.torch.message_passing.edges import Edges
from autosparse.torch.message_passing.expressions import Expression, Leaf, factors_of

_SPARSE_COST = 4  # of a multiply-add along an edge, over that of one in a dense product
_FEW_TARGETS = 0.6  # of all nodes, as in a sampled graph. Below this a linear map skips the other nodes
_SMALL = 50_000  # edges, below which that is faster unsorted, however often the graph comes


@dataclass(frozen=True)
class Epilogue:
    """What is done to an aggregation's result, in this order."""

    linear: Leaf | None = None  # the weight of a linear map
    addends: tuple[Leaf, ...] = ()  # each has a row for every target, or one that they share
    relu: bool = False

    def applied_in_place(self, total: Any) -> Any:
        """Apply it in torch. Unless there is a linear map, that overwrites `total`."""
        if self.linear:
            total = F.linear(total, self.linear.tensor)
        for addend in self.addends:
            total.add_(addend.tensor)
        return total.relu_() if self.relu else total


_NOTHING = Epilogue()


@dataclass
class Product:
    """The "sum", "mean", "max" or "min" of the weighted sources, over each target's edges."""

    edges: Edges
    weights: Any  # a vector, or None for ones
    sources: Any  # a matrix
    reduce: str

    @classmethod
    def of(cls, edges: Edges, message: Expression, reduce: str) -> Product | None:
        """Return the aggregation of a message, if it is such a product."""
        factors = factors_of(message.node)
        leaves = {factor.index: factor for factor in factors if isinstance(factor, Leaf)}
        if len(leaves) != len(factors) or leaves.keys() - {"entry"} != {"column"}:
            return None
        weights, sources = leaves.get("entry"), leaves["column"].current()
        if weights and math.prod(weights.features) != 1:
            return None
        vector = weights and _as(weights.current().reshape(-1), message.dtype)
        matrix = sources if sources.dim() == 2 else sources.reshape(sources.shape[0], -1)
        return cls(edges, vector, _as(matrix, message.dtype), reduce)

    @property
    def is_plain(self) -> bool:
        """Whether it is a sum or a mean with constant weights, in full precision on the CPU."""
        return (
            self.reduce in ("sum", "mean")
            and not (self.weights is not None and self.weights.requires_grad)
            and self.sources.dtype in (torch.float32, torch.float64)
            and not self.edges.on_gpu
        )

    def run(self, epilogue: Epilogue = _NOTHING) -> Any:
        """Return the result as a new tensor. Only a plain product may have an epilogue."""
        self.edges.kernels.add("unsorted" if self._can_run_unsorted else "sorted")
        if epilogue.linear:
            return self._mapped(epilogue.linear.tensor, replace(epilogue, linear=None))
        if self._can_run_unsorted and self.edges.avoids_sorting:
            return epilogue.applied_in_place(self._unsorted(self.edges.index["row"], self.edges.size("row")))
        return self._sorted(epilogue)

    @property
    def _can_run_unsorted(self) -> bool:
        return len(self.edges.pattern) == 1 and self.is_plain

    def _mapped(self, weight: Any, rest: Epilogue) -> Any:
        """Return the result with a linear map, which runs before or after the product, as is cheaper."""
        edges, rows = self.edges, self.edges.size("row")
        is_small = edges.count < _SMALL and USES.get() is None  # a recording must see a kernel
        is_unsorted = self._can_run_unsorted and (edges.avoids_sorting or is_small)
        targets = edges.targets() if is_unsorted else self._for_graph("targets", edges.targets)
        has_few_targets = len(targets) < _FEW_TARGETS * rows
        if has_few_targets and is_unsorted:
            return _spread(F.linear(self._unsorted_at(targets), weight), targets, rows, rest)
        if self._is_cheaper_to_map_first(weight):
            sources = F.linear(edges.rows_for_step("column", self.sources, weight), weight)
            return replace(self, sources=sources).run(rest)
        if has_few_targets:
            return _spread(F.linear(self.run().index_select(0, targets), weight), targets, rows, rest)
        return rest.applied_in_place(F.linear(self.run(), weight))

    def _is_cheaper_to_map_first(self, weight: Any) -> bool:
        def cost(nodes: int, width: int, has_gradient: bool) -> int:
            passes = 2 if has_gradient and torch.is_grad_enabled() else 1
            return passes * (nodes * weight.numel() + _SPARSE_COST * self.edges.count * width)

        (outputs, inputs), learns = weight.shape, self.sources.requires_grad
        first = cost(self.sources.shape[0], outputs, learns or weight.requires_grad)
        return first < 0.9 * cost(self.edges.size("row"), inputs, learns)

    def _unsorted(self, target: Any, rows: int) -> Any:
        self.edges.listing.current()
        source = self.edges.index["column"]
        return unsorted.multiplied(self.sources, self._weights_of_sum(), target, source, rows)

    def _unsorted_at(self, targets: Any) -> Any:
        """Return the rows of these targets, which must be all that have an edge."""
        places = targets.new_empty(self.edges.size("row")).index_copy_(0, targets, torch.arange(len(targets)))
        return self._unsorted(places.index_select(0, self.edges.index["row"]), len(targets))

    def _for_graph(self, name: Hashable, build: Callable[[], Any], *others: Any) -> Any:
        """Return what `build` makes of the graph and these other tensors, from a cache."""
        pattern, *placement = self.edges.matrix()
        return derived((name, *placement), [*pattern, *others], lambda: seal(build()))

    def _weights_of_sum(self) -> Any:
        """Return the weights that make a plain product a sum. Its gradient then needs no division."""
        if self.reduce == "sum":
            return self.weights
        of_targets = self.edges.degrees.reciprocal().to(self.sources.dtype)
        shares = of_targets.index_select(0, self.edges.index["row"])
        return shares if self.weights is None else shares * self.weights

    def _sorted(self, epilogue: Epilogue) -> Any:
        matrix, weights, sources, reduce = self.edges.matrix(), self.weights, self.sources, self.reduce
        if reduce == "mean" and self.is_plain:
            weights = self._for_graph(("mean", sources.dtype), self._weights_of_sum, weights)
            reduce = "sum"
        if reduce in ("max", "min") or (weights is not None and weights.requires_grad):
            sources = self.edges.safe_to_save(sources)
        else:
            sources = _unwatched(sources)
        operands = {str(number): _unwatched(leaf.tensor) for number, leaf in enumerate(epilogue.addends)}
        operands["sources"] = sources
        indices = tuple(addend.index for addend in epilogue.addends)
        operator, order = _operator(weights is not None, reduce, indices, epilogue.relu)
        return matrix.apply(operator, weights, *(operands[name] for name in order))


def _spread(mapped: Any, targets: Any, rows: int, epilogue: Epilogue) -> Any:
    """Apply an epilogue to a tensor that has these rows at the targets, and zeros elsewhere."""
    result = sum((addend.tensor for addend in epilogue.addends), mapped.new_zeros(1, mapped.shape[1]))
    if len(result) != rows:
        result = result.repeat(rows, 1)
    result.index_add_(0, targets, mapped)
    return result.relu_() if epilogue.relu else result


@functools.lru_cache(maxsize=64)
def _operator(is_weighted: bool, reduce: str, addends: tuple[Any, ...], relu: bool) -> tuple[str, list[str]]:
    """Without an epilogue it is a built-in operator, which users may have tuned."""
    if addends or relu:

        def finish(total: Any, count: Any) -> Any:
            for number, index in enumerate(addends):
                total = total + Operand(str(number), index)
            return np.maximum(total, 0) if relu else total

        sources = at_column("sources")
        op, order = operator_for(Reduction(VALUE * sources if is_weighted else sources, finish=finish))
        return op.json, order
    if is_weighted and reduce == "sum":
        return OPERATORS["spmm"].bind(1).json, ["sources"]
    return gspmm.bind(1, message="mul" if is_weighted else "copy", reduce=reduce).json, ["sources"]


def _as(tensor: Any, dtype: Any) -> Any:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)  # `to` takes microseconds to do nothing


def _unwatched(tensor: Any) -> Any:
    """Return the same memory with its own version counter, for an operand that no gradient reads."""
    return _Unwatched.apply(tensor) if tensor.requires_grad else tensor.data


class _Unwatched(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any) -> Any:
        return tensor.data

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient
