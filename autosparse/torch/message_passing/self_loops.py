"""Replacing a graph's self-loops without removing any edge, for a GPU or a compiler.

PyG removes the old loops with a mask, whose size the host must wait for. Here they stay, and the edges'
weights or scores make up for them.
"""

from __future__ import annotations

from typing import Any

import torch
from torch_geometric import nn as gnn
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils.num_nodes import maybe_num_nodes

from autosparse.torch.message_passing.edges import plain

_NORMALIZING = (gnn.GCNConv, gnn.GCN2Conv, gnn.SGConv, gnn.SSGConv, gnn.MixHopConv, gnn.APPNP)
_ATTENDING = (gnn.GATConv, gnn.GATv2Conv)


def can_keep_loops(layer: Any, args: Any, options: dict[str, Any]) -> bool:
    """Return whether a call of the layer is known to give the same result with the old loops."""
    if layer.aggr not in ("add", "sum"):
        return False
    if layer.original_class in _ATTENDING:  # `return_attention_weights` would show the edges
        return len(args) <= 3 and options.get("return_attention_weights") is None
    return layer.original_class in _NORMALIZING and not getattr(layer, "dropout", 0)


def gcn_norm_keeping_loops(
    edge_index: Any, edge_weight: Any, num_nodes: int | None, improved: bool, flow: str, dtype: Any
) -> Any:
    """Do as `gcn_norm` does with self-loops, except that a node's old loops share the new one's weight."""
    edges, nodes = plain(edge_index), maybe_num_nodes(edge_index, num_nodes)
    node, is_loop = edges[0], edges[0] == edges[1]
    if edge_weight is None:
        edge_weight = torch.ones(edges.shape[1], dtype=dtype, device=edges.device)
        of_loops = edge_weight.new_ones(nodes)
    else:  # a new loop takes the weight of the node's old one
        defaults = edge_weight.new_full((nodes + 1,), 2.0 if improved else 1.0)
        of_loops = defaults.index_put((node.masked_fill(~is_loop, nodes),), edge_weight)[:nodes]
    shares = of_loops / torch.ones_like(of_loops).index_add(0, node, is_loop.to(of_loops.dtype))
    weights = torch.cat([shares.index_select(0, node).where(is_loop, edge_weight), shares])
    return gcn_norm(with_new_loops(edges, nodes), weights, nodes, False, False, flow, dtype)


def with_new_loops(edges: Any, nodes: int) -> Any:
    loops = torch.arange(nodes, dtype=edges.dtype, device=edges.device)
    return torch.cat([edges, loops.expand(2, nodes)], dim=1)


def loop_penalties(old_edges: Any, count: int, dtype: Any) -> Any:
    """Return what to add to `count` edges' scores, so that the old loops among the first get no attention."""
    is_old_loop = torch.nn.functional.pad(old_edges[0] == old_edges[1], (0, count - old_edges.shape[1]))
    return is_old_loop.to(dtype).unsqueeze(1) * (torch.finfo(dtype).min / 2)
