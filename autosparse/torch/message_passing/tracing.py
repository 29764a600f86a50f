"""One traced call of a layer, and the tensors in it that are not computed until their elements are needed."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_map_only

from autosparse.torch.message_passing.edges import Edges
from autosparse.torch.message_passing.expressions import Refusal

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)

# The functions that read nothing of a tensor but its shape, dtype and device.
METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "layout")),
    *(getattr(torch.Tensor, name).__get__ for name in ("is_cuda", "is_cpu", "is_nested", "is_sparse")),
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "is_floating_point", "__len__")),
    *(getattr(torch.Tensor, name) for name in ("new_zeros", "new_ones", "new_empty", "new_full")),
    torch.is_floating_point,
}


class Trace:
    """One call of a layer."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.is_pygs = layer.original_class.__module__.startswith("torch_geometric.")  # and so well behaved
        self.avoids_sorting = False  # its graph would not repay sorting or caching
        self.may_defer = False  # an aggregation may wait for the steps that follow it
        self.keeps_loops = False  # as `self_loops` describes

        self.edges: Edges | None = None  # of the latest `propagate` or `edge_updater`
        self.old_edges: Any = None  # whose loops the layer has asked to remove, if they were kept
        self.stored_for: list[str] = []  # the functions that needed a tensor's elements
        self.has_deferred = False
        self.refusal: str | None = None  # why the call must be made again
        self.is_open = True
        self.tensors: list[weakref.ref[LazyTensor]] = []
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

    def close(self) -> bool:
        """Compute the tensors that outlive the call, before an optimizer steps. Return whether any do."""
        self.is_open = False
        kept = [tensor for reference in self.tensors if (tensor := reference()) is not None]
        for tensor in kept:
            tensor.computed()
        return bool(kept)


TRACE: ContextVar[Trace | None] = ContextVar("trace", default=None)


def _autograd_state() -> tuple[bool, Any]:
    """Return what changes inside an `autograd.Function`, and inside a checkpoint."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return torch._C._is_fwd_grad_enabled(), hooks and hooks[0]


class LazyTensor(torch.Tensor):
    """It records what is done to it until `computed` is first called, and then stands for that result."""

    owner: Trace

    def computed(self) -> Any:
        """Return the ordinary tensor that this one stands for."""
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Only code outside Python gets here, and autograd has not seen what it does."""
        tensors: list[LazyTensor] = []
        tree_map_only(LazyTensor, tensors.append, (args, kwargs))
        tensors[0].owner.refuse("it passes messages to TorchScript or to an autograd.Function")


def map_tensors(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    """Return the value with each tensor of this kind in it, or in its tuples, lists and dicts, replaced."""
    if type(value) in (tuple, list):
        return type(value)([map_tensors(kind, function, item) for item in value])
    if type(value) is dict:
        return {key: map_tensors(kind, function, item) for key, item in value.items()}
    return function(value) if issubclass(type(value), kind) else value  # torch's isinstance is slow


def all_computed(value: Any) -> Any:
    return map_tensors(LazyTensor, lambda tensor: tensor.computed(), value)


def is_dense_float(value: Any) -> bool:
    """Return whether this is an ordinary tensor that a kernel can read."""
    return is_dense(value) and value.dtype in FLOATS and value.numel() > 0


def is_dense(value: Any) -> bool:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided
    return is_plain and (value.is_cpu or value.is_cuda)
