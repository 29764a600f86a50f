"""Replacements for PyTorch Geometric's layers. They keep PyG's code, and change only the aggregation.

A call that the kernels do not cover, such as one with a sparse adjacency or message hooks, runs as before.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch_geometric import EdgeIndex
from torch_geometric.nn import GATConv, GCNConv, GINConv, SAGEConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import add_self_loops, remove_self_loops

from autosparse.ops import OPERATORS
from autosparse.ops.graph_attention import GRAPH_ATTENTION
from autosparse.runtime.torch_tensors import is_transformed
from autosparse.torch.memo import derived
from autosparse.torch.ops import Matrix
from autosparse.torch.routing import operator_text
from autosparse.torch.self_loops import replace_loops, weights_after_replacing

_REDUCTIONS = {"add": "sum", "sum": "sum", "mean": "mean", "max": "max", "min": "min"}
_STEPS = ("propagate", "message", "aggregate", "edge_update")


class _SparsePropagation:
    """A mixin that runs a layer's `propagate` on sparse kernels."""

    @staticmethod
    def reason_to_skip(layer: Any) -> str | None:
        """Return the reason why the layer cannot be replaced, or None if it can."""
        reductions = ("add", "sum") if isinstance(layer, GATConv) else tuple(_REDUCTIONS)
        if not isinstance(layer.aggr, str) or layer.aggr not in reductions:
            return f"it aggregates by {layer.aggr}"
        if layer.flow != "source_to_target":
            return f"its flow is {layer.flow}"
        if getattr(layer, "lin_edge", None) is not None:
            return "its attention reads edge features"
        hooks = (getattr(layer, f"_{step}_forward{when}_hooks") for step in _STEPS for when in ("", "_pre"))
        return "it is hooked or being explained" if layer.explain or any(hooks) else None

    @classmethod
    def convert(cls, layer: Any) -> None:
        """Make the layer one of this class. Its parameters, buffers and hooks stay."""
        bound = getattr(vars(layer).get("propagate"), "__func__", None)
        if bound is type(layer).propagate:  # an earlier explanation left it, and it would hide this class's
            del layer.propagate
        layer.__class__ = cls

    def covers(self, x: Any, edge_index: Any) -> bool:
        """Return whether the kernels can serve a call with these inputs."""
        x = _pair(x)[0]
        listed = type(edge_index) is EdgeIndex or (
            isinstance(edge_index, torch.Tensor) and edge_index.layout is torch.strided
        )
        plain = x.layout is torch.strided and x.dim() == 2 and x.is_floating_point()
        return (
            listed
            and plain
            and x.device.type in ("cpu", "cuda")
            and not self.reason_to_skip(self)
            and not is_transformed()
        )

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

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """Do nothing. PyG's own method would overwrite this class's `propagate` with a generated one."""


class SparseSAGEConv(_SparsePropagation, SAGEConv):
    pass


class SparseGINConv(_SparsePropagation, GINConv):
    pass


class SparseGCNConv(_SparsePropagation, GCNConv):
    def forward(self, x: Any, edge_index: Any, edge_weight: Any = None) -> Any:
        is_pair = isinstance(x, tuple | list)
        if not self.normalize or self.cached or is_pair or not self.covers(x, edge_index):
            return super().forward(x, edge_index, edge_weight)
        edges = _plain(edge_index)
        if edges.is_cuda and self.add_self_loops:
            return self._forward_on_gpu(x, edges, edge_weight)
        if edges.is_cuda or (edge_weight is not None and edge_weight.requires_grad):
            return super().forward(x, edge_index, edge_weight)
        rules = (x.shape[0], self.improved, self.add_self_loops, self.flow, x.dtype)

        def normalise() -> tuple[Any, Any]:
            index, weight = gcn_norm(edges, edge_weight, *rules)
            return index.clone(), weight

        normalised = _cached(("gcn", *rules), [edges, edge_weight], normalise)
        return GCNConv.forward(_LayerView(self, normalize=False), x, *normalised)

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
                edges = _cached(
                    ("loops", nodes),
                    [given],
                    lambda: add_self_loops(remove_self_loops(given)[0], num_nodes=nodes)[0],
                )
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
            operands.append(dropout_factors(source, (edges.shape[1], self.heads), self.dropout).unsqueeze(-1))
        operator = operator_text(GRAPH_ATTENTION, len(operands), slope=self.negative_slope)
        return Matrix([edges], source.shape[0], own.shape[0]).T.apply(operator, None, *operands)


REPLACEMENTS = {
    GCNConv: SparseGCNConv,
    SAGEConv: SparseSAGEConv,
    GINConv: SparseGINConv,
    GATConv: SparseGATConv,
}


def dropout_factors(like: Any, shape: tuple[int, int], share: float) -> Any:
    """Return dropout's factors. On a CPU, NumPy draws them from torch's seed.

    torch itself would take longer to draw them than the attention takes to run.
    """
    if torch.compiler.is_compiling() or like.is_cuda:
        return like.new_empty(shape).bernoulli_(1 - share).div_(1 - share or 1)
    draws = np.random.default_rng(int(torch.randint(1 << 62, ()))).random(shape, np.float32)
    return torch.from_numpy(draws).ge_(share).to(like.dtype).div_(1 - share or 1)


class _LayerView:
    """A view of a layer with some attributes overridden, for one call of its own `forward`."""

    def __init__(self, layer: Any, **changes: Any) -> None:
        self._layer, self._changes = layer, changes

    def __getattr__(self, name: str) -> Any:
        return self._changes[name] if name in self._changes else getattr(self._layer, name)


def _scores_of_nodes(edges: Any, alpha: Any, **others: Any) -> Any:
    """Stand in for `edge_updater`, and pass on the nodes' scores without computing one for each edge."""
    return alpha


def _cached(tag: Hashable, tensors: list[Any], build: Callable[[], Any]) -> Any:
    """Return `build()`, cached by the tensors' contents unless the model is being compiled."""
    return build() if torch.compiler.is_compiling() else derived(tag, tensors, build)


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
