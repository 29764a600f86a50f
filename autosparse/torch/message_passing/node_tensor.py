"""An aggregation that waits for the linear map, the additions and the ReLU that follow it."""

from __future__ import annotations

import weakref
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch.nn import functional as F

from autosparse.errors import InputError
from autosparse.torch.message_passing.expressions import Leaf
from autosparse.torch.message_passing.products import Epilogue, Product
from autosparse.torch.message_passing.tracing import METADATA, LazyTensor, Trace, is_dense_float, map_tensors

_LEAST_ELEMENTS = 200_000  # of the sources, from which one pass less over the result repays the recording

_ADD = {torch.add, torch.Tensor.add, torch.Tensor.__add__, torch.Tensor.__radd__}
_MATMUL = {torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__}
_RELU = {torch.relu, torch.Tensor.relu, F.relu}
_ADD_IN_PLACE, _RELU_IN_PLACE = {torch.Tensor.add_, torch.Tensor.__iadd__}, {torch.relu_, torch.Tensor.relu_}


def deferred(trace: Trace | None, product: Product) -> Any:
    """Return the product's result, as a `NodeTensor` where waiting may pay."""
    is_large = product.sources.numel() >= _LEAST_ELEMENTS and product.sources.shape[1] > 1
    can_wait = is_large and product.is_plain and trace and trace.may_defer and trace.can_record
    if not trace or not can_wait or any(map(_has_hooks, trace.layer.children())):
        return product.run()
    trace.has_deferred = True
    return NodeTensor(trace, _Aggregation(product), Epilogue())


def _has_hooks(root: Any) -> bool:
    """Return whether a user's hook could keep what goes into or comes out of a module's parts."""
    tables = (table for m in root.modules() for table in (m._forward_pre_hooks, m._forward_hooks))
    owners = (getattr(hook, "__module__", None) or "" for table in tables for hook in table.values())
    return not all(owner.startswith("autosparse.") for owner in owners)


class _Aggregation:
    """A product, with the tensors that wait for it."""

    def __init__(self, product: Product) -> None:
        self.product = product
        self.waiting: list[weakref.ref[NodeTensor]] = []
        self._read = [Leaf("entry", t) for t in (product.weights, product.sources) if t is not None]

    def run(self, trace: Trace) -> None:
        """Give each of those tensors its result. The epilogue is fused if only one is still held."""
        tensors = [tensor for reference in self.waiting if (tensor := reference()) is not None]
        leaves = [leaf for t in tensors for leaf in (t.epilogue.linear, *t.epilogue.addends) if leaf]
        if any(leaf.is_edited for leaf in (self.product.edges.listing, *self._read, *leaves)):
            trace.refuse("it edits a tensor in place after an aggregation has read it")
        with torch.set_grad_enabled(trace.grad_enabled), torch.autocast("cpu", enabled=False):
            if len(tensors) == 1:
                tensors[0].result = self.product.run(tensors[0].epilogue)
                return
            total = self.product.run()
            for tensor in tensors:
                is_overwritten = not tensor.epilogue.linear and tensor.epilogue != Epilogue()
                tensor.result = tensor.epilogue.applied_in_place(total.clone() if is_overwritten else total)


class NodeTensor(LazyTensor):
    """A tensor with a row for each target."""

    @staticmethod
    def __new__(cls: Any, trace: Trace, aggregation: _Aggregation, epilogue: Epilogue) -> Any:
        shape, dtype = _shape(aggregation.product, epilogue), aggregation.product.sources.dtype
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, requires_grad=trace.grad_enabled)

    def __init__(self, trace: Trace, aggregation: _Aggregation, epilogue: Epilogue) -> None:
        self.owner, self.epilogue, self._aggregation = trace, epilogue, aggregation
        self.result: Any = None
        trace.tensors.append(weakref.ref(self))
        aggregation.waiting.append(weakref.ref(self))
        if trace.grad_enabled:
            with torch._C.DisableTorchFunctionSubclass():
                self.register_hook(_refuse_gradient)

    def computed(self) -> Any:
        self.owner.require_visible_gradients()
        if self.result is None:
            self._aggregation.run(self.owner)
        return self.result

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _ADD and not kwargs and type(args[-1]) is NodeTensor and torch.is_tensor(args[0]):
            args = args[::-1]
        if args and type(tensor := args[0]) is NodeTensor and tensor.result is None:
            tensor.owner.require_visible_gradients()
            if function in METADATA:
                blank = torch.empty((), dtype=tensor._dtype).expand(tensor._shape)
                return function(blank, *args[1:], **kwargs)
            args = tensor, *map_tensors(NodeTensor, NodeTensor.computed, args[1:])
            can_record = tensor.result is None and tensor.owner.can_record
            if can_record and (epilogue := tensor._followed_by(function, args[1:], kwargs)):
                if function in _ADD_IN_PLACE | _RELU_IN_PLACE or kwargs.get("inplace"):
                    tensor.epilogue = epilogue
                    return tensor
                return NodeTensor(tensor.owner, tensor._aggregation, epilogue)
        args, kwargs = map_tensors(NodeTensor, NodeTensor.computed, (args, kwargs))
        return function(*args, **kwargs)

    @property
    def _shape(self) -> tuple[int, int]:
        return _shape(self._aggregation.product, self.epilogue)

    @property
    def _dtype(self) -> Any:
        return self._aggregation.product.sources.dtype

    def _followed_by(self, function: Any, args: Any, options: dict[str, Any]) -> Epilogue | None:
        """Return the epilogue with one more step, or None if it cannot hold that."""
        epilogue, (rows, width) = self.epilogue, self._shape
        tensors = [arg for arg in args if arg is not None]
        if epilogue.relu or not all(
            is_dense_float(t) and t.is_cpu and t.dtype == self._dtype for t in tensors
        ):
            return None
        if function in _RELU | _RELU_IN_PLACE and not args:
            return replace(epilogue, relu=True)
        if options or not tensors or torch.is_autocast_enabled("cpu"):
            return None
        first, *others = tensors
        if function in _ADD | _ADD_IN_PLACE and first.shape in ((width,), (1, width), (rows, width)):
            addend = (
                Leaf("row", first)
                if first.shape == (rows, width)
                else Leaf("shared", first.reshape(1, width))
            )
            return replace(epilogue, addends=(*epilogue.addends, addend))
        if (function is F.linear or function in _MATMUL) and first.dim() == 2 and epilogue == Epilogue():
            weight = first if function is F.linear else first.T
            if (
                weight.shape[1] == width
                and len(weight) > 1
                and all(b.shape == weight.shape[:1] for b in others)
            ):
                return Epilogue(Leaf("shared", weight), tuple(Leaf("shared", bias[None]) for bias in others))
        return None


def _shape(product: Product, epilogue: Epilogue) -> tuple[int, int]:
    width = epilogue.linear.tensor.shape[0] if epilogue.linear else product.sources.shape[1]
    return product.edges.size("row"), width


def _refuse_gradient(gradient: Any) -> NoReturn:
    """Only an `autograd.Function` that never read its argument can send it a gradient."""
    raise InputError(
        "the layer passes an aggregation to an autograd.Function that does not read it: "
        "pass a clone of it, or call autosparse.torch.restore on the layer"
    )
