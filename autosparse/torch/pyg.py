"""Four of PyTorch Geometric's layers, written out for the calls that `message_passing` does not trace.

Those are calls on a GPU, which must never wait for the host, and calls that a compiler captures as one graph.
"""

from __future__ import annotations

from typing import Any

import torch
from torch_geometric import EdgeIndex
from torch_geometric.nn import GATConv, GCNConv, GINConv, SAGEConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import add_self_loops, remove_self_loops

from autosparse.ops import OPERATORS
from autosparse.ops.graph_attention import GRAPH_ATTENTION
from autosparse.runtime.torch_tensors import is_transformed
from autosparse.torch.ops import Matrix
from autosparse.torch.routing import operator_text
from autosparse.torch.self_loops import replace_loops, weights_after_replacing

_REDUCTIONS = {"add": "sum", "sum": "sum", "mean": "mean", "max": "max", "min": "min"}
_STEPS = ("propagate", "message", "aggregate", "edge_update")


def is_observed(layer: Any) -> bool:
    """Return whether a hook or an explainer reads the layer's messages."""
    hooks = (getattr(layer, f"_{step}_forward{when}_hooks") for step in _STEPS for when in ("", "_pre"))
    return bool(layer.explain) or any(hooks)


class _SparsePropagation:
    """A mixin that runs a layer's `propagate` on sparse kernels."""

    def covers(self: Any, x: Any, edge_index: Any) -> bool:
        """Return whether this class serves a call with these inputs."""
        x = _pair(x)[0]
        if not (x.is_cuda or (x.is_cpu and torch.compiler.is_compiling())):
            return False
        reductions = ("add", "sum") if isinstance(self, GATConv) else tuple(_REDUCTIONS)
        is_usual = (
            isinstance(self.aggr, str)
            and self.aggr in reductions
            and self.flow == "source_to_target"
            and getattr(self, "lin_edge", None) is None
        )
        listed = type(edge_index) is EdgeIndex or (
            isinstance(edge_index, torch.Tensor) and edge_index.layout is torch.strided
        )
        plain = x.layout is torch.strided and x.dim() == 2 and x.is_floating_point()
        return is_usual and listed and plain and not is_observed(self) and not is_transformed()

    def propagate(self: Any, edge_index: Any, size: Any = None, **inputs: Any) -> Any:
        x, weight = inputs["x"], inputs.get("edge_weight")
        if "alpha" in inputs or not self.covers(x, edge_index):
            return super().propagate(edge_index, size=size, **inputs)  # type: ignore[misc]
        sources, reduce = _pair(x)[0], _REDUCTIONS[self.aggr]
        if weight is not None:
            dtype = torch.promote_types(sources.dtype, weight.dtype)
            sources, weight = sources.to(dtype), weight.reshape(-1).to(dtype)
        if weight is not None and reduce == "sum":
            operator = operator_text(OPERATORS["spmm"], 1)
        else:
            message = "copy" if weight is None else "mul"
            operator = operator_text(OPERATORS["gspmm"], 1, message=message, reduce=reduce)
        by_source = Matrix([_plain(edge_index)], sources.shape[0], _target_count(x, size, edge_index))
        return by_source.T.apply(operator, weight, sources)

    _jinja_propagate = propagate  # PyG binds this to the layer when `explain` or `decomposed_layers` is reset


class SparseSAGEConv(_SparsePropagation, SAGEConv):
    pass


class SparseGINConv(_SparsePropagation, GINConv):
    pass


class SparseGCNConv(_SparsePropagation, GCNConv):
    def forward(self, x: Any, edge_index: Any, edge_weight: Any = None) -> Any:
        is_pair = isinstance(x, tuple | list)
        adds_loops = self.normalize and self.add_self_loops and not self.cached
        if adds_loops and not is_pair and x.is_cuda and self.covers(x, edge_index):
            return self._forward_on_gpu(x, _plain(edge_index), edge_weight)
        return super().forward(x, edge_index, edge_weight)

    def _forward_on_gpu(self, x: Any, edges: Any, weights: Any) -> Any:
        nodes = x.shape[0]
        if weights is not None:
            weights = weights_after_replacing(edges, weights, nodes, 2.0 if self.improved else 1.0)
        edges = replace_loops(edges, nodes, nodes)
        normalised = gcn_norm(edges, weights, nodes + 1, False, False, self.flow, x.dtype)
        layer = _LayerView(self, normalize=False, propagate=self._propagate_past_spare_node)
        return GCNConv.forward(layer, x, *normalised)

    def _propagate_past_spare_node(self, edges: Any, x: Any, edge_weight: Any) -> Any:
        nodes = x.shape[0]
        return self.propagate(edges, size=(nodes, nodes + 1), x=x, edge_weight=edge_weight)[:nodes]


class SparseGATConv(_SparsePropagation, GATConv):
    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Any = None,
        size: Any = None,
        return_attention_weights: Any = None,
    ) -> Any:
        sources, targets = _pair(x)
        if return_attention_weights is not None or targets is None or not self.covers(x, edge_index):
            return super().forward(x, edge_index, edge_attr, size, return_attention_weights)
        edges = given = _plain(edge_index)
        attend = self._attend
        if self.add_self_loops:
            nodes = min(sources.shape[0], targets.shape[0]) if size is None else min(size)
            if given.is_cuda:
                edges, attend = replace_loops(given, nodes, targets.shape[0]), self._attend_past_spare_node
            else:
                edges = add_self_loops(remove_self_loops(given)[0], num_nodes=nodes)[0]
        fused = _LayerView(self, add_self_loops=False, edge_updater=_scores_of_nodes, propagate=attend)
        return GATConv.forward(fused, x, edges, None, size)

    def _attend_past_spare_node(self, edges: Any, x: Any, alpha: Any, size: Any) -> Any:
        source, own = alpha
        return self._attend(edges, x, (source, torch.nn.functional.pad(own, (0, 0, 0, 1))), size)[:-1]

    def _attend(self, edges: Any, x: Any, alpha: Any, size: Any) -> Any:
        """Compute the scores, their softmax and the weighted sum in one kernel."""
        source, own = alpha
        operands = [own, source, x[0].to(source.dtype)]
        if self.training and self.dropout:
            kept = source.new_empty(edges.shape[1], self.heads, 1).bernoulli_(1 - self.dropout)
            operands.append(kept.div_(1 - self.dropout or 1))
        operator = operator_text(GRAPH_ATTENTION, len(operands), slope=self.negative_slope)
        return Matrix([edges], source.shape[0], own.shape[0]).T.apply(operator, None, *operands)


UNTRACED = {
    GCNConv: SparseGCNConv,
    SAGEConv: SparseSAGEConv,
    GINConv: SparseGINConv,
    GATConv: SparseGATConv,
}


class _LayerView:
    """A view of a layer with some attributes overridden, for one call of its own `forward`."""

    def __init__(self, layer: Any, **changes: Any) -> None:
        self._layer, self._changes = layer, changes

    def __getattr__(self, name: str) -> Any:
        return self._changes[name] if name in self._changes else getattr(self._layer, name)


def _scores_of_nodes(edges: Any, alpha: Any, **others: Any) -> Any:
    """Stand in for `edge_updater`, and pass on the nodes' scores without computing one for each edge."""
    return alpha


def _pair(x: Any) -> Any:
    return x if isinstance(x, tuple | list) else (x, x)


def _plain(edge_index: Any) -> Any:
    return edge_index.as_tensor() if type(edge_index) is EdgeIndex else edge_index


def _target_count(x: Any, size: Any, edge_index: Any) -> int:
    """Return the number of target nodes."""
    sources, targets = _pair(x)
    if size is None and type(edge_index) is EdgeIndex:
        size = edge_index.sparse_size()
    if size is not None and size[1] is not None:
        return size[1]
    return (sources if targets is None else targets).shape[0]
