"""The class that a `MessagePassing` layer gets, which traces its calls.

PyG's own `propagate` and `edge_updater` still run. Only the methods with which they gather and aggregate are
overridden. Every call is traced anew, so no attribute, mode or shape can go stale.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch_geometric.nn import MessagePassing, aggr

import autosparse.torch.message_passing.rules  # noqa: F401 (registers the rules)
from autosparse.errors import InputError
from autosparse.runtime.torch_tensors import is_transformed
from autosparse.torch.message_passing import captured, kernels
from autosparse.torch.message_passing.edge_tensor import EdgeTensor, is_pending
from autosparse.torch.message_passing.edges import Edges, is_graph
from autosparse.torch.message_passing.expressions import Expression, Leaf, Refusal
from autosparse.torch.message_passing.history import History
from autosparse.torch.message_passing.node_tensor import deferred
from autosparse.torch.message_passing.products import Product
from autosparse.torch.message_passing.self_loops import can_keep_loops
from autosparse.torch.message_passing.tracing import (
    TRACE,
    LazyTensor,
    Trace,
    all_computed,
    is_dense,
    is_dense_float,
)
from autosparse.torch.message_passing.utilities import with_stand_ins

_USER_STEPS = ("forward", "message", "aggregate", "message_and_aggregate", "update", "edge_update")
_HOOKS = [
    f"_{step}_forward{when}_hooks"
    for step in ("propagate", "message", "aggregate", "edge_update")
    for when in ("", "_pre")
]
_REDUCTIONS = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MaxAggregation: "max",
    aggr.MinAggregation: "min",
}


_histories: weakref.WeakKeyDictionary[Any, History] = weakref.WeakKeyDictionary()


def reason_to_skip(layer: Any) -> str | None:
    """Return the reason why the layer cannot be traced, or None if it can."""
    if layer.explain or any(getattr(layer, name) for name in _HOOKS):
        return "it is hooked or being explained; remove the hooks first"
    if layer.decomposed_layers != 1:
        return "it is decomposed; set decomposed_layers to 1"
    return None


def remark(layer: Any) -> str | None:
    """Return what kept the layer's latest call from being fused in full, if anything did."""
    history = _histories.get(layer, History())
    if history.stored_for and not history.refusal:
        return f"it stores a tensor for each edge, for {', '.join(dict.fromkeys(history.stored_for))}"
    return history.refusal


def convert(layer: Any) -> None:
    """Give the layer a subclass of its class. Its parameters, buffers and hooks stay."""
    if not isinstance(layer, _Traced):  # as it is if torch has parametrized it since an earlier call
        _set_class(layer, _traced_class(layer.__class__))


def revert(layer: Any) -> None:
    _set_class(layer, layer.original_class)


def _set_class(layer: Any, new: type) -> None:
    bound = getattr(vars(layer).get("propagate"), "__func__", None)
    if bound is type(layer).propagate:  # an earlier explanation left it, and it would hide the new class's
        del layer.propagate
    layer.__class__ = new


class _Traced:
    """A mixin that overrides the steps of `propagate` and `edge_updater` that touch each edge."""

    def _check_input(self: Any, edge_index: Any, size: Any) -> Any:
        sizes = super()._check_input(edge_index, size)  # type: ignore[misc]
        trace = _trace_of(self)
        if not trace:
            return sizes
        if not trace.edges or trace.edges.graph is not edge_index or trace.edges.listing.is_edited:
            is_covered = is_graph(edge_index) and (edge_index.is_cpu or edge_index.is_cuda)
            edges = Edges(edge_index, self.flow, trace.avoids_sorting) if is_covered else None
            trace.edges = edges if edges and edges.count > 1 else None  # one edge would look broadcast
        elif not trace.is_pygs:  # it may have edited them in a way that torch does not count
            trace.edges.forget_copies()
        return sizes

    def _index_select(self: Any, src: Any, index: Any) -> Any:
        trace, src = _trace_of(self), all_computed(src)
        if trace and (edges := trace.edges) and is_dense_float(src) and self.node_dim in (0, -src.dim()):
            side = edges.side_of(index)
            if side and src.device == edges.device and edges.accepts(side, src.shape[0]):
                edges.note_gathered(src)
                return EdgeTensor(trace, edges, Expression.of(side, src))
        return super()._index_select(src, index)  # type: ignore[misc]

    def _lift(self: Any, src: Any, edge_index: Any, dim: int) -> Any:
        """PyG's own method bypasses `_index_select` for a sparse adjacency."""
        trace = _trace_of(self)
        if trace and trace.edges and edge_index.layout is not torch.strided:
            return self._index_select(src, trace.edges.index["row" if dim else "column"])
        return super()._lift(src, edge_index, dim)  # type: ignore[misc]

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """Do nothing. PyG's own method would generate a `propagate` for this class."""

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        """Pickle the layer by its original class, since no module has this one by name."""
        return _new_layer, (self.original_class,), self.__getstate__()


def _new_layer(original: type) -> Any:
    return object.__new__(_traced_class(original))


def _aggregate(self: Any, inputs: Any, index: Any, ptr: Any = None, dim_size: Any = None) -> Any:
    """Stand in for PyG's default `aggregate`. Other aggregations reach the kernels through `rules.py`."""
    trace, module = _trace_of(self), self.aggr_module
    if trace and (edges := trace.edges) and type(module) in _REDUCTIONS and dim_size is not None:
        message = None
        if is_pending(inputs) and inputs.edges is edges:
            message, inputs.is_bypassed = inputs.expression, True
        elif is_dense_float(inputs := all_computed(inputs)) and inputs.shape[:1] == (edges.count,):
            message = Expression.of("entry", inputs)
        is_hooked = module._forward_hooks or module._forward_pre_hooks
        is_plain = message and not is_hooked and self.node_dim in (0, -1 - len(message.features))
        if message and is_plain and edges.side_of(index) == "row" and edges.accepts("row", dim_size):
            reduce = _REDUCTIONS[type(module)]
            product = Product.of(edges, message, reduce) if len(message.features) == 1 else None
            return deferred(trace, product) if product else kernels.aggregated(edges, message, reduce)
    return MessagePassing.aggregate(self, inputs, index, ptr, dim_size)


@functools.cache
def _traced_class(original: Any) -> type:
    members: dict[str, Any] = {"original_class": original, "__module__": __name__}
    if original.aggregate is MessagePassing.aggregate:
        members["aggregate"] = _aggregate
    for name in dir(original):
        function = inspect.getattr_static(original, name)
        is_inherited = hasattr(MessagePassing, name) and name not in _USER_STEPS
        if not isinstance(function, FunctionType) or is_inherited:
            continue
        traced = with_stand_ins(function)
        if name == "forward" or {"propagate", "edge_updater"} & set(function.__code__.co_names):
            members[name] = _entry_point(function, traced or function)
        elif traced:
            members[name] = _step(function, traced)
    return type(original.__name__, (_Traced, original), members)


def _step(untraced: Callable[..., Any], traced: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(untraced)
    def method(self: Any, /, *args: Any, **options: Any) -> Any:
        return (traced if _trace_of(self) else untraced)(self, *args, **options)

    return method


def _entry_point(untraced: Callable[..., Any], traced: Callable[..., Any]) -> Callable[..., Any]:
    def run(self: Any, /, *args: Any, **options: Any) -> Any:
        if (trace := TRACE.get()) and trace.layer is self:
            return traced(self, *args, **options)
        if options.get("return_attention_weights") is not None and torch.is_grad_enabled():
            return untraced(self, *args, **options)  # the caller may want the gradient of those weights
        history = _histories.get(self) or _histories.setdefault(self, History())
        while trace := _new_trace(self, history, args, options):
            random_states = [(each, each.get_state()) for each in _generators(args, options)]
            inputs = [Leaf("entry", value) for value in (*args, *options.values()) if is_dense(value)]
            try:
                return _run_traced(trace, traced, args, options)
            except Refusal as refusal:
                trace.refusal = str(refusal)
            except Exception:  # TorchScript turns a refusal into an error of its own
                if not trace.refusal:
                    raise
            finally:
                history.note(trace)
            if any(leaf.is_edited for leaf in inputs):
                raise InputError(f"the layer has edited its input in place, and {trace.refusal}: edit a copy")
            for generator, state in random_states:
                generator.set_state(state)
        return untraced(self, *args, **options)

    outside_the_compiler = torch.compiler.disable(run)

    @functools.wraps(untraced)
    def method(self: Any, /, *args: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling():
            needs_one_graph = not torch.compiler.is_dynamo_compiling() or captured.needs_one_graph()
            if needs_one_graph or _on_gpu(args, options):
                can_capture = untraced.__name__ == "forward" and not reason_to_skip(self)
                result = captured.forward(self, *args, **options) if can_capture else None
                if result is not None:
                    return result
                if needs_one_graph:
                    return untraced(self, *args, **options)
            else:
                captured.leave_caller_uncompiled(__file__)
        return outside_the_compiler(self, *args, **options)

    return method


def _run_traced(trace: Trace, function: Callable[..., Any], args: Any, options: Any) -> Any:
    layer, token = trace.layer, TRACE.set(trace)
    try:
        result = function(layer, *args, **options)
        has_kept_tensors = trace.close()
    finally:
        trace.is_open = False
        TRACE.reset(token)
    if has_kept_tensors:
        attributes = vars(layer)
        attributes.update({name: v.computed() for name, v in attributes.items() if isinstance(v, LazyTensor)})
    return _for_caller(result)


def _for_caller(value: Any) -> Any:
    """Return a result with ordinary tensors, and with a copy of any graph, since that may be the cache's."""
    if type(value) in (tuple, list):
        return type(value)(map(_for_caller, value))
    if type(value) is dict:
        return {key: _for_caller(item) for key, item in value.items()}
    return value.clone() if is_graph(value) else all_computed(value)


def _trace_of(layer: Any) -> Trace | None:
    if torch.compiler.is_compiling():
        return None
    trace = TRACE.get()
    return trace if trace and trace.layer is layer and trace.can_record else None


def _new_trace(layer: Any, history: History, args: Any, options: dict[str, Any]) -> Trace | None:
    """Return a trace for a call with these arguments, or None if it should run as before."""
    if history.refusal or is_transformed() or torch.jit.is_tracing() or reason_to_skip(layer):
        return None
    if not _on_gpu(args, options):
        return history.trace_on_cpu(layer, (*args, *options.values()))
    trace = Trace(layer)
    trace.keeps_loops = can_keep_loops(layer, args, options)
    return trace


def _generators(args: Any, options: dict[str, Any]) -> list[Any]:
    """Return the random generators that a call may draw from."""
    uses_gpu = torch.cuda.is_initialized() and _on_gpu(args, options)
    if uses_gpu and not torch.cuda.is_current_stream_capturing():
        return [torch.default_generator, *torch.cuda.default_generators]
    return [torch.default_generator]


def _on_gpu(args: Any, options: dict[str, Any]) -> bool:
    values = [*args, *options.values()]
    values += [item for value in values if isinstance(value, dict) for item in value.values()]
    return any(isinstance(value, torch.Tensor) and value.is_cuda for value in values)
