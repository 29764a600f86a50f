"""Stand-ins for the functions of PyG's that a layer calls by name, such as `softmax` and `gcn_norm`."""

from __future__ import annotations

import dis
from collections.abc import Callable
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import torch
from torch_geometric import EdgeIndex, utils
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.nn.conv.rgcn_conv import masked_edge_index

from autosparse.torch.memo import derived, fingerprint, seal
from autosparse.torch.message_passing import self_loops, unsorted
from autosparse.torch.message_passing.edge_tensor import EdgeTensor, is_pending
from autosparse.torch.message_passing.edges import Edges, is_graph, plain
from autosparse.torch.message_passing.expressions import Concatenation, Expression, Weights
from autosparse.torch.message_passing.node_tensor import deferred
from autosparse.torch.message_passing.products import Product
from autosparse.torch.message_passing.tracing import TRACE, all_computed, is_dense_float
from autosparse.torch.sparse_buffers import LAYOUTS, pattern_of, values_of


def _softmax(src: Any, index: Any = None, ptr: Any = None, num_nodes: Any = None, dim: int = 0) -> Any:
    trace = TRACE.get()
    if trace and trace.old_edges is not None:
        src = src + self_loops.loop_penalties(trace.old_edges, src.shape[0], src.dtype)
    if trace and trace.can_record and (edges := trace.edges) and edges.side_of(index) == "row":
        score = None
        if is_pending(src) and src.edges is edges and not isinstance(src.expression.node, Concatenation):
            score, src.is_bypassed = src.expression, True
        elif is_dense_float(src) and src.shape[:1] == (edges.count,):
            score = Expression.of("entry", src)
        if score and dim in (0, -src.dim()) and (num_nodes is None or edges.accepts("row", num_nodes)):
            weights = Weights(score, score.features)
            return EdgeTensor(trace, edges, Expression(weights, score.features, score.dtype))
    return utils.softmax(src, index, ptr, num_nodes, dim)


def _spmm(src: Any, other: Any, reduce: str = "sum") -> Any:
    reduction, other = "sum" if reduce == "add" else reduce, all_computed(other)
    is_sparse = is_graph(src) and src.layout in LAYOUTS and src.dim() == 2
    if not is_sparse or src.requires_grad or torch.is_autocast_enabled(src.device.type):
        return utils.spmm(src, other, reduce)
    fits = is_dense_float(other) and other.shape[:-1] == src.shape[1:]
    fits = fits and (other.dtype, other.device) == (src.dtype, src.device)
    adds_duplicates_first = src.layout is torch.sparse_coo and not src.is_coalesced()
    if not fits or reduction not in (("sum",) if adds_duplicates_first else ("sum", "mean", "max", "min")):
        return utils.spmm(src, other, reduce)
    edges = Edges(src)
    edges.note_gathered(other)
    return deferred(TRACE.get(), Product(edges, values_of(src), other, reduction))


def _gcn_norm(
    edge_index: Any,
    edge_weight: Any = None,
    num_nodes: Any = None,
    improved: bool = False,
    add_self_loops: bool = True,
    flow: str = "source_to_target",
    dtype: Any = None,
) -> Any:
    trace, args = TRACE.get(), (edge_index, edge_weight, num_nodes, improved, add_self_loops, flow, dtype)
    if trace and add_self_loops and is_graph(edge_index) and edge_index.layout is torch.strided:
        if trace.keeps_loops:
            return self_loops.gcn_norm_keeping_loops(
                edge_index, edge_weight, num_nodes, improved, flow, dtype
            )
        is_plain = (
            type(edge_index) is torch.Tensor and edge_index.is_cpu and edge_weight is None and not improved
        )
        if trace.avoids_sorting and is_plain and num_nodes and dtype in (torch.float32, torch.float64):
            return unsorted.gcn_normalized(edge_index, num_nodes, flow, dtype)
    return _once_for_a_graph(gcn_norm, *args)


def _remove_self_loops(edge_index: Any, edge_attr: Any = None) -> Any:
    trace = TRACE.get()
    if trace and trace.keeps_loops and edge_attr is None and edge_index.layout is torch.strided:
        trace.old_edges = plain(edge_index)
        return trace.old_edges, None
    return _once_for_a_graph(utils.remove_self_loops, edge_index, edge_attr)


def _once_for_a_graph(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Return the function's result from a cache, as copies unless the layer can be trusted with it."""
    if not (trace := TRACE.get()) or trace.avoids_sorting:
        return function(*args, **options)
    is_shared = trace.is_pygs and not getattr(trace.layer, "cached", False)
    given = [*args, *options.values()]
    tensors = [value for value in given if isinstance(value, torch.Tensor)]
    constants = [value for value in given if not isinstance(value, torch.Tensor)]
    if not (tensors and all(map(_can_be_cached, tensors)) and all(map(_is_constant, constants))):
        return function(*args, **options)
    tag = function, *options, *map(_description, given)
    arrays = [array for tensor in tensors for array in _arrays_of(tensor)]

    def build() -> list[Any]:
        result = _copied(function(*args, **options))
        for tensor in _tensors_of(result):
            for array in _arrays_of(tensor):
                seal(array)
        return [result, _versions(result)]

    entry = derived(tag, arrays, build)
    if is_shared and _versions(entry[0]) != entry[1]:  # the layer's code has edited it
        with torch.inference_mode(False):
            entry[:] = build()
    return entry[0] if is_shared else _copied(entry[0])


def _can_be_cached(tensor: Any) -> bool:
    is_plain = type(tensor) in (torch.Tensor, EdgeIndex) and tensor.layout in (torch.strided, *LAYOUTS)
    return is_plain and tensor.is_cpu and not tensor.requires_grad


def _is_constant(value: Any) -> bool:
    return isinstance(value, int | float | str | torch.dtype | None)


def _description(value: Any) -> Any:
    """Return what tells calls apart, other than the tensors' contents."""
    if not isinstance(value, torch.Tensor):
        return type(value), value
    if type(value) is EdgeIndex:
        return EdgeIndex, value.sparse_size(), value.sort_order, value.is_undirected
    if value.layout is torch.strided:
        return fingerprint(value) if value.dtype is torch.bool else None  # each relation's mask has an entry
    return value.layout, value.shape, value.layout is torch.sparse_coo and value.is_coalesced()


def _arrays_of(tensor: Any) -> list[Any]:
    if tensor.layout is not torch.strided:
        return [*pattern_of(tensor), values_of(tensor)]
    return [tensor.as_tensor() if type(tensor) is EdgeIndex else tensor]


def _copied(result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(map(_copied, result))
    return None if result is None else result.clone()


def _tensors_of(result: Any) -> list[Any]:
    return [tensor for tensor in (result if isinstance(result, tuple) else [result]) if tensor is not None]


def _versions(result: Any) -> list[int]:
    return [tensor._version for tensor in _tensors_of(result)]


_STAND_INS: dict[int, Callable[..., Any]] = {
    id(utils.softmax): _softmax,
    id(utils.spmm): _spmm,
    id(gcn_norm): _gcn_norm,
    id(utils.remove_self_loops): _remove_self_loops,
    **{
        id(function): partial(_once_for_a_graph, function)
        for function in (
            masked_edge_index,
            utils.add_remaining_self_loops,
            utils.add_self_loops,
            utils.get_laplacian,
        )
    },
}


def with_stand_ins(function: Any) -> Callable[..., Any] | None:
    """Return a version of the function that calls the stand-ins, or None if it would call none.

    It runs the same code with a copy of its globals, so PyG's modules and the user's stay as they are.
    """
    if not isinstance(function, FunctionType) or _writes_globals(function.__code__):
        return None
    names = [name for name in function.__code__.co_names if id(function.__globals__.get(name)) in _STAND_INS]
    if not names:
        return None

    def call(*args: Any, **options: Any) -> Any:
        scope = dict(function.__globals__)
        scope.update({name: _STAND_INS.get(id(scope[name]), scope[name]) for name in names})
        copy = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy(*args, **options)

    return call


def _writes_globals(code: CodeType) -> bool:
    writes = any(step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for step in dis.get_instructions(code))
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return writes or "globals" in code.co_names or any(map(_writes_globals, inner))
