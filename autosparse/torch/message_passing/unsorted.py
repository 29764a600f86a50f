"""A product straight from an edge list, for a graph that is used once. Nothing is sorted or hashed."""

from __future__ import annotations

from typing import Any

import torch

from autosparse.backends.cpu.modules import load_pass
from autosparse.hardware.devices import host_cpu
from autosparse.ops.edge_list_product import add_rows
from autosparse.torch.message_passing.edges import Edges


def covers(edges: Edges, weights: Any, sources: Any, reduce: str) -> bool:
    learns_weights = weights is not None and weights.requires_grad
    is_listed, is_plain = len(edges.pattern) == 1, sources.dtype in (torch.float32, torch.float64)
    return reduce in ("sum", "mean") and is_listed and is_plain and not learns_weights


def multiplied(edges: Edges, weights: Any, sources: Any, reduce: str) -> Any:
    """Return the sum or the mean, over each target's edges, of the sources' rows times the edges' weights."""
    rows, target = edges.matrix().size.rows, edges.index["row"]
    if reduce == "mean":
        counts = sources.new_zeros(rows).index_add_(0, target, sources.new_ones(edges.count))
        shares = counts.index_select(0, target).reciprocal_()
        weights = shares if weights is None else weights * shares
    return _Product.apply(sources, weights, target, edges.index["column"], rows)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sources: Any, weights: Any, target: Any, source: Any, rows: int) -> Any:
        ctx.save_for_backward(weights, target, source)
        ctx.cols, width = sources.shape
        result = sources.new_zeros(rows, width)
        tensors = [t if t is None else t.contiguous() for t in (target, source, weights, sources, result)]
        dtypes = [t if t is None else str(t.dtype).removeprefix("torch.") for t in tensors]
        code = load_pass(host_cpu(), add_rows, ("size",) * 4 + tuple(dtypes))
        arrays = [(t.data_ptr(), t.numel()) for t in tensors if t is not None]
        if code.run(True, 1, 1, len(target), rows, ctx.cols, width, *arrays):
            raise IndexError(f"edge_index must hold sources below {ctx.cols} and targets below {rows}")
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        weights, target, source = ctx.saved_tensors
        return _Product.apply(gradient, weights, source, target, ctx.cols), None, None, None, None
