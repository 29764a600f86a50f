"""A product straight from an edge list, for a graph that is used once. Nothing is sorted or hashed."""

from __future__ import annotations

from typing import Any

import torch

from autosparse.ops.graph_passes import add_rows
from autosparse.torch.message_passing.edges import Edges
from autosparse.torch.message_passing.passes import run_pass


def covers(edges: Edges, weights: Any, sources: Any, reduce: str) -> bool:
    return reduce in ("sum", "mean") and len(edges.pattern) == 1 and takes(weights, sources)


def takes(weights: Any, sources: Any) -> bool:
    """Return whether the weights are constants, and the sources are in full precision."""
    learns_weights = weights is not None and weights.requires_grad
    return sources.dtype in (torch.float32, torch.float64) and not learns_weights


def multiplied(edges: Edges, weights: Any, sources: Any, reduce: str) -> Any:
    """Return the sum or the mean, over each target's edges, of the sources' rows times the edges' weights."""
    rows, target = edges.size("row"), edges.index["row"]
    edges.listing.current()
    if reduce == "mean":
        shares = edges.shares(sources.dtype)
        weights = shares if weights is None else weights * shares
    return _Product.apply(sources, weights, target, edges.index["column"], rows)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sources: Any, weights: Any, target: Any, source: Any, rows: int) -> Any:
        ctx.save_for_backward(weights, target, source)
        ctx.cols, width = sources.shape
        result, count = sources.new_empty(rows, width), target.shape[0]
        tensors = [t if t is None else t.contiguous() for t in (target, source, weights, sources)]
        if run_pass(add_rows, count * width, (count, rows, ctx.cols, width), *tensors, result):
            raise IndexError(f"edge_index must hold sources below {ctx.cols} and targets below {rows}")
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        weights, target, source = ctx.saved_tensors
        return _Product.apply(gradient, weights, source, target, ctx.cols), None, None, None, None
