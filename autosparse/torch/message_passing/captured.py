"""Layers under torch.compile and torch.export, where nothing can be traced by running it.

The commonest can stay in the compiler's graph: their own `forward` runs, but `propagate` is a call of the op.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch_geometric import EdgeIndex
from torch_geometric import nn as gnn
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from autosparse.ops import OPERATORS
from autosparse.ops.graph_attention import GRAPH_ATTENTION
from autosparse.runtime.torch_tensors import is_transformed
from autosparse.torch.message_passing import self_loops
from autosparse.torch.message_passing.edges import plain
from autosparse.torch.ops import Matrix
from autosparse.torch.routing import operator_text

_REDUCTIONS = {"add": "sum", "sum": "sum", "mean": "mean", "max": "max", "min": "min"}


@torch.compiler.assume_constant_result
def needs_one_graph() -> bool:
    """Return whether torch.compile was given `fullgraph=True`, or is exporting."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    translator = InstructionTranslator.current_tx()
    return bool(translator.one_graph or translator.export)


@torch.compiler.assume_constant_result
def leave_caller_uncompiled(own_file: str) -> None:
    """Have torch.compile skip the function that calls the layer, as it does for a graph break in a loop.

    The pieces between layers are too small to gain. One that ends in a ReLU must also store a mask for the
    backward pass, at which inductor's CPU code can be slower than the layers themselves.
    """
    from torch._dynamo.exc import SkipFrame
    from torch._dynamo.symbolic_convert import InstructionTranslator

    if InstructionTranslator.current_tx().f_code.co_filename != own_file:
        raise SkipFrame("it calls a graph layer that autosparse traces")


def forward(layer: Any, /, *args: Any, **options: Any) -> Any:
    """Return the result of the layer's `forward`, or None if this module does not cover the call."""
    function = _FORWARDS.get(layer.original_class)
    if function is None or layer.flow != "source_to_target" or is_transformed():
        return None
    if layer.original_class in (gnn.GCNConv, gnn.GATConv):
        is_known = self_loops.can_keep_loops(layer, args, options)
    else:
        is_known = isinstance(layer.aggr, str) and layer.aggr in _REDUCTIONS
    return function(layer, *args, **options) if is_known and _covers(*args, **options) else None


def _covers(x: Any, edge_index: Any, *others: Any, **options: Any) -> bool:
    sources = _pair(x)[0]
    is_plain = sources.layout is torch.strided and sources.dim() == 2 and sources.is_floating_point()
    is_listed = isinstance(edge_index, torch.Tensor) and edge_index.layout is torch.strided
    return is_plain and is_listed and (sources.is_cpu or sources.is_cuda)


class _LayerView:
    """A view of a layer with some attributes overridden, for one call of its own `forward`."""

    def __init__(self, layer: Any, **changes: Any) -> None:
        self._layer, self._changes = layer, changes

    def __getattr__(self, name: str) -> Any:
        return self._changes[name] if name in self._changes else getattr(self._layer, name)


def _with_product(layer: Any, *args: Any, **options: Any) -> Any:
    view = _LayerView(layer, propagate=partial(_product, _REDUCTIONS[layer.aggr]))
    return layer.original_class.forward(view, *args, **options)


def _product(reduce: str, edge_index: Any, x: Any, edge_weight: Any = None, size: Any = None) -> Any:
    sources, targets = _pair(x)
    if edge_weight is not None:
        dtype = torch.promote_types(sources.dtype, edge_weight.dtype)
        sources, edge_weight = sources.to(dtype), edge_weight.reshape(-1).to(dtype)
    if edge_weight is not None and reduce == "sum":
        operator = operator_text(OPERATORS["spmm"], 1)
    else:
        message = "copy" if edge_weight is None else "mul"
        operator = operator_text(OPERATORS["gspmm"], 1, message=message, reduce=reduce)
    if size is None and type(edge_index) is EdgeIndex:
        size = edge_index.sparse_size()
    rows = size[1] if size and size[1] is not None else (sources if targets is None else targets).shape[0]
    return Matrix([plain(edge_index)], sources.shape[0], rows).T.apply(operator, edge_weight, sources)


def _gcn(layer: Any, x: Any, edge_index: Any, edge_weight: Any = None) -> Any:
    if isinstance(x, tuple | list):
        return None
    graph = layer._cached_edge_index if layer.normalize else (edge_index, edge_weight)
    if graph is None:
        given = edge_index, edge_weight, x.shape[0], layer.improved
        if layer.add_self_loops:
            graph = self_loops.gcn_norm_keeping_loops(*given, layer.flow, x.dtype)
        else:
            graph = gcn_norm(*given, False, layer.flow, x.dtype)
        if layer.cached:
            layer._cached_edge_index = graph
    view = _LayerView(layer, normalize=False, propagate=partial(_product, "sum"))
    return gnn.GCNConv.forward(view, x, *graph) if _covers(x, graph[0]) else None


def _gat(layer: Any, x: Any, edge_index: Any, edge_attr: Any = None, size: Any = None, **others: Any) -> Any:
    sources, targets = _pair(x)
    if targets is None or layer.lin_edge is not None:
        return None
    edges, old_edges = plain(edge_index), plain(edge_index)[:, :0]
    if layer.add_self_loops:
        nodes = min(sources.shape[0], targets.shape[0]) if size is None else min(size)
        edges, old_edges = self_loops.with_new_loops(edges, nodes), edges

    def attend(edges: Any, x: Any, alpha: Any, size: Any) -> Any:
        source, own = alpha
        penalties = self_loops.loop_penalties(old_edges, edges.shape[1], source.dtype)
        operands = [own, source, penalties, x[0].to(source.dtype)]
        if layer.training and layer.dropout:
            ones = source.new_ones(edges.shape[1], layer.heads, 1)
            operands.append(torch.nn.functional.dropout(ones, layer.dropout))
        operator = operator_text(GRAPH_ATTENTION, len(operands), slope=layer.negative_slope)
        return Matrix([edges], source.shape[0], own.shape[0]).T.apply(operator, None, *operands)

    view = _LayerView(layer, add_self_loops=False, edge_updater=_scores_of_nodes, propagate=attend)
    return gnn.GATConv.forward(view, x, edges, None, size)


def _scores_of_nodes(edges: Any, alpha: Any, **others: Any) -> Any:
    """Stand in for `edge_updater`, and pass on the nodes' scores without computing one for each edge."""
    return alpha


def _pair(x: Any) -> Any:
    return x if isinstance(x, tuple | list) else (x, x)


_FORWARDS: dict[type, Callable[..., Any]] = {
    gnn.GCNConv: _gcn,
    gnn.GATConv: _gat,
    gnn.SAGEConv: _with_product,
    gnn.GINConv: _with_product,
    gnn.GraphConv: _with_product,
}
