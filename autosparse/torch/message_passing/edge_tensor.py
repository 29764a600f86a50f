"""A tensor with a row for each edge, which is not computed until some function needs its elements."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_map_only

from autosparse.torch.message_passing import kernels
from autosparse.torch.message_passing.edges import Edges
from autosparse.torch.message_passing.expressions import Expression, Refusal, Unsupported

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)

# A rule takes a call's arguments, and returns its result or raises `Unsupported`. `rules.py` fills this.
RULES: dict[Any, Callable[..., Any]] = {}

_METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "layout")),
    *(getattr(torch.Tensor, name).__get__ for name in ("is_cuda", "is_cpu", "is_nested", "is_sparse")),
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "is_floating_point", "__len__")),
    *(getattr(torch.Tensor, name) for name in ("new_zeros", "new_ones", "new_empty", "new_full")),
    torch.is_floating_point,
}
_WATCH_GRADIENTS = (torch.Tensor.register_hook, torch.Tensor.retain_grad, torch.autograd.grad)


class Trace:
    """One call of a layer."""

    def __init__(self, layer: Any, avoids_sorting: bool = False, keeps_loops: bool = False) -> None:
        self.layer = layer
        self.is_pygs = layer.original_class.__module__.startswith("torch_geometric.")  # and so well behaved
        self.keeps_loops = keeps_loops  # as `self_loops` describes
        self.old_edges: Any = None  # whose loops the layer has asked to remove, if they were kept
        self.avoids_sorting = avoids_sorting  # its graph is too small to repay sorting or caching
        self.edges: Edges | None = None  # of the latest `propagate` or `edge_updater`
        self.stored_for: list[str] = []  # the functions that needed a tensor's elements
        self.refusal: str | None = None  # why the call must be made again without tracing
        self.is_open = True
        self.tensors: list[weakref.ref[EdgeTensor]] = []
        self.grad_enabled = torch.is_grad_enabled()
        self._autograd_state = _autograd_state()

    @property
    def can_record(self) -> bool:
        """Whether a step may be put off. It may not inside a `no_grad` block of the layer's."""
        return self.is_open and torch.is_grad_enabled() == self.grad_enabled

    def require_visible_gradients(self) -> None:
        if self.is_open and _autograd_state() != self._autograd_state:
            self.refuse("it passes messages to an autograd.Function or a checkpoint")

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = reason
        raise Refusal(reason)

    def close(self) -> None:
        """Compute the tensors that outlive the call, before an optimizer changes what they read."""
        self.is_open = False
        for reference in self.tensors:
            if (tensor := reference()) is not None:
                tensor.computed()


TRACE: ContextVar[Trace | None] = ContextVar("trace", default=None)


def _autograd_state() -> tuple[bool, Any]:
    """Return what changes inside an `autograd.Function`, and inside a checkpoint."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return torch._C._is_fwd_grad_enabled(), hooks and hooks[0]


class EdgeTensor(torch.Tensor):
    """It holds an expression until `computed` is first called, and from then on stands for that result."""

    @staticmethod
    def __new__(cls: Any, trace: Trace, edges: Edges, expression: Expression) -> Any:
        shape = edges.count, *expression.features
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=expression.dtype, device=edges.device)

    def __init__(self, trace: Trace, edges: Edges, expression: Expression) -> None:
        self.owner, self.edges, self.expression = trace, edges, expression
        self.view_of: tuple[EdgeTensor, Callable[[Any], Any]] | None = None
        self.is_aliased = False  # it is a view, or has one
        self.is_bypassed = False  # a step has read its expression, so that step's gradient will not reach it
        self._computed: Any = None
        trace.tensors.append(weakref.ref(self))

    def like(self, expression: Expression) -> EdgeTensor:
        """Return a tensor on the same edges."""
        return EdgeTensor(self.owner, self.edges, expression)

    def viewed(self, expression: Expression, view: Callable[[Any], Any]) -> EdgeTensor:
        """Return a tensor that will share this one's memory, as the result of `view` does."""
        result = self.like(expression)
        result.view_of, result.is_aliased, self.is_aliased = (self, view), True, True
        return result

    @property
    def is_stored(self) -> bool:
        return self._computed is not None or (self.view_of is not None and self.view_of[0].is_stored)

    def computed(self) -> Any:
        """Return the ordinary tensor that this one stands for."""
        if self._computed is None:
            with torch.set_grad_enabled(self.owner.grad_enabled):
                if self.view_of:
                    self._computed = self.view_of[1](self.view_of[0].computed())
                else:
                    self._computed = kernels.stored(self.edges, self.expression)
        return self._computed

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        pending: list[EdgeTensor] = []

        def resolved(tensor: EdgeTensor) -> Any:
            tensor.owner.require_visible_gradients()
            if tensor.is_bypassed and tensor.owner.is_open and function in _WATCH_GRADIENTS:
                tensor.owner.refuse("it asks for the gradient of a message")
            if tensor.is_stored:
                return tensor.computed()
            pending.append(tensor)
            return tensor

        args, kwargs = map_edge_tensors(resolved, args), map_edge_tensors(resolved, kwargs or {})
        if not pending:
            return function(*args, **kwargs)
        first = pending[0]
        if function in _METADATA and args and args[0] is first:
            blank = torch.empty((), dtype=first.expression.dtype, device=first.edges.device)
            return function(blank.expand(first.edges.count, *first.expression.features), *args[1:], **kwargs)
        if function in RULES and first.owner.can_record and all(t.edges is first.edges for t in pending):
            try:
                result = RULES[function](*args, **kwargs)
            except Unsupported:
                pass
            else:
                for tensor in pending:
                    tensor.is_bypassed |= tensor is not result
                return result
        first.owner.stored_for.append(getattr(function, "__name__", str(function)).strip("_"))
        return function(*all_computed(args), **all_computed(kwargs))

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Only code outside Python gets here, and autograd has not seen what it does."""
        tensors: list[EdgeTensor] = []
        tree_map_only(EdgeTensor, tensors.append, (args, kwargs))
        tensors[0].owner.refuse("it passes messages to TorchScript or to an autograd.Function")


def map_edge_tensors(function: Callable[[EdgeTensor], Any], value: Any) -> Any:
    """Return the value with each `EdgeTensor` in it, or in its tuples, lists and dicts, replaced."""
    if isinstance(value, EdgeTensor):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)([map_edge_tensors(function, item) for item in value])
    if type(value) is dict:
        return {key: map_edge_tensors(function, item) for key, item in value.items()}
    return value


def all_computed(value: Any) -> Any:
    return map_edge_tensors(EdgeTensor.computed, value)


def is_pending(value: Any) -> bool:
    """Return whether this is an `EdgeTensor` whose expression still says what it holds."""
    return isinstance(value, EdgeTensor) and not value.is_stored


def is_dense_float(value: Any) -> bool:
    """Return whether this is an ordinary tensor that a kernel can read."""
    return is_dense(value) and value.dtype in FLOATS and value.numel() > 0


def is_dense(value: Any) -> bool:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided
    return is_plain and (value.is_cpu or value.is_cuda)
