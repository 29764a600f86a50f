"""A tensor with a row for each edge, which is not computed until some function needs its elements."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from autosparse.torch.message_passing import kernels
from autosparse.torch.message_passing.edges import Edges
from autosparse.torch.message_passing.expressions import Expression, Unsupported
from autosparse.torch.message_passing.tracing import METADATA, LazyTensor, Trace, all_computed, map_tensors

# A rule takes a call's arguments, and returns its result or raises `Unsupported`. `rules.py` fills this.
RULES: dict[Any, Callable[..., Any]] = {}

_WATCH_GRADIENTS = (torch.Tensor.register_hook, torch.Tensor.retain_grad, torch.autograd.grad)


class EdgeTensor(LazyTensor):
    """It holds what the layer has computed for each edge as an expression."""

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

        def resolved(tensor: LazyTensor) -> Any:
            if not isinstance(tensor, EdgeTensor):
                return tensor.computed()
            tensor.owner.require_visible_gradients()
            if tensor.is_bypassed and tensor.owner.is_open and function in _WATCH_GRADIENTS:
                tensor.owner.refuse("it asks for the gradient of a message")
            if tensor.is_stored:
                return tensor.computed()
            pending.append(tensor)
            return tensor

        args = map_tensors(LazyTensor, resolved, args)
        kwargs = map_tensors(LazyTensor, resolved, kwargs) if kwargs else {}
        if not pending:
            return function(*args, **kwargs)
        first = pending[0]
        if function in METADATA and args and args[0] is first:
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


def is_pending(value: Any) -> bool:
    """Return whether this is an `EdgeTensor` whose expression still says what it holds."""
    return isinstance(value, EdgeTensor) and not value.is_stored
