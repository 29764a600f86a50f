"""Working straight from an edge list, for a graph that is used once. Nothing is sorted or hashed."""

from __future__ import annotations

from typing import Any

import torch

from autosparse.ops.graph_passes import add_rows, normalize
from autosparse.torch.message_passing.passes import run_pass


def multiplied(sources: Any, weights: Any, target: Any, source: Any, rows: int) -> Any:
    """Return the sum, over each target's edges, of the sources' rows times the edges' constant weights."""
    if sources.requires_grad and torch.is_grad_enabled():
        return _Product.apply(sources, weights, target, source, rows)
    (cols, width), count = sources.shape, target.shape[0]
    result = sources.new_empty(rows, width)
    tensors = [t if t is None else t.contiguous() for t in (target, source, weights, sources)]
    if run_pass(add_rows, count * width, (count, rows, cols, width), *tensors, result):
        raise IndexError(f"edge_index must hold sources below {cols} and targets below {rows}")
    return result


def gcn_normalized(edge_index: Any, nodes: int, flow: str, dtype: Any) -> tuple[Any, Any]:
    """Return what `gcn_norm` does for unweighted edges, with self-loops, in float32 or float64."""
    given = edge_index.shape[1]
    edges, weights, scales = (
        edge_index.new_empty(2 * (given + nodes)),
        torch.empty(given + nodes, dtype=dtype),
        torch.empty(nodes, dtype=dtype),
    )
    sizes = given, nodes, int(flow == "source_to_target")
    count = run_pass(normalize, 0, sizes, edge_index.contiguous(), edges, weights, scales)
    if count < 0:
        raise IndexError(f"edge_index must hold nodes below {nodes}")
    return edges[: 2 * count].view(2, count), weights[:count]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sources: Any, weights: Any, target: Any, source: Any, rows: int) -> Any:
        ctx.save_for_backward(weights, target, source)
        ctx.cols = sources.shape[0]
        return multiplied(sources, weights, target, source, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        weights, target, source = ctx.saved_tensors
        return multiplied(gradient, weights, source, target, ctx.cols), None, None, None, None
