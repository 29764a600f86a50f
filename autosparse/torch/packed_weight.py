"""A tensor that stands for a compressed weight. Its products run on a kernel, and nothing can write it."""

from __future__ import annotations

import copy
import secrets
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from autosparse.backends.cpu.layers.spec import Geometry
from autosparse.errors import InputError
from autosparse.runtime.torch_tensors import is_transformed
from autosparse.torch import packed_state
from autosparse.torch.attention import attention_with
from autosparse.torch.layer_calls import (
    empty_result,
    flat_geometry,
    geometry_from,
    geometry_of,
    is_recorded,
    require_fit,
    result_dtype,
)
from autosparse.torch.layer_kernels import ACTIVATIONS, Product, Rounded, usual_kernel
from autosparse.torch.library import define, gradient_of

_stores: weakref.WeakValueDictionary[int, Store] = weakref.WeakValueDictionary()


@dataclass(eq=False)
class Store:
    """What a `PackedWeight` and its aliases hold."""

    shape: tuple[int, ...]  # with the outputs first
    dtype: Any
    precision: str | None = None
    inputs_first: bool = False  # whether the layer sees it transposed
    was_trainable: bool = False
    exact: Any = None  # the dense weight, where the model also reads it, as it does a tied embedding
    product: Product | None = None
    is_read: bool = field(default=False, init=False)
    handle: Any = field(init=False)  # a tensor, by which an op finds the store

    def __post_init__(self) -> None:
        _stores[number := secrets.randbits(63)] = self  # so that no other process has a store of this number
        self.handle = torch.tensor(number, device="cpu")

    @property
    def nbytes(self) -> int:
        return (0 if self.exact is None else self.exact.nbytes) + (
            self.product.kernel.nbytes if self.product else 0
        )

    def rounded(self) -> Rounded:
        if self.exact is not None:
            return Rounded.of(self.exact.T if self.inputs_first else self.exact, self.precision)
        assert self.product
        return self.product.kernel.weight()

    def dense(self) -> Any:
        """Return the weight as the layer sees it."""
        self.is_read = True
        if self.exact is not None:
            return self.exact
        dense = self.rounded().to(self.dtype)
        return dense.T.contiguous() if self.inputs_first else dense

    def pack(self, weight: Rounded) -> None:
        self.product = Product(usual_kernel(weight))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle and copy only what does not depend on the machine."""
        fields = self.shape, self.dtype, self.precision, self.inputs_first, self.was_trainable, self.exact
        return Store, fields, self.product and packed_state.to_state(self.rounded())

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.pack(packed_state.from_state(state, self.shape, self.precision))


class PackedWeight(torch.Tensor):
    """Reading it in any other way than as a layer's weight unpacks it for that one operation."""

    store: Store
    handle: Any

    def __new__(cls, store: Store, handle: Any = None) -> PackedWeight:
        shape = store.shape[::-1] if store.inputs_first else store.shape
        strides = store.exact.stride() if store.exact is not None and not store.product else None
        with torch.inference_mode(False):  # a view must share the version counter of its weight
            weight = torch.Tensor._make_wrapper_subclass(cls, shape, strides, dtype=store.dtype, device="cpu")
        weight.store, weight.handle = store, store.handle if handle is None else handle
        return weight

    def __init__(self, store: Store, handle: Any = None) -> None:
        pass

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (handler := _HANDLERS.get(function)) and (
            result := handler(*args, **kwargs)
        ) is not NotImplemented:
            return result
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return cls(args[0].store, args[0].handle)
        if op is torch.ops.aten.copy_.default and _are_aliases(*args[:2]):
            return args[0]
        given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(a.name) for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
        if any(isinstance(tensor, cls) for tensor in tree_leaves(written)):
            refuse_write()
        args, kwargs = tree_map_only(cls, lambda weight: weight.store.dense(), (args, kwargs))
        result = op(*args, **kwargs)
        return tree_map_only(torch.Tensor, _read_only, result) if op.is_view else result

    def __repr__(self) -> str:
        return f"PackedWeight({tuple(self.shape)}, precision={self.store.precision!r})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return parameter_for, (self.store,)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return parameter_for(copy.deepcopy(self.store, memo))

    def tolist(self) -> Any:
        return self.store.dense().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.store.dense().numpy()
        array.flags.writeable = False
        return array


def parameter_for(store: Store) -> Any:
    with torch.inference_mode(False):
        return torch.nn.Parameter(PackedWeight(store), requires_grad=False)


def _read_only(view: Any) -> PackedWeight:
    return PackedWeight(Store(tuple(view.shape), view.dtype, exact=view))


def _are_aliases(a: Any, b: Any) -> bool:
    return isinstance(a, PackedWeight) and isinstance(b, PackedWeight) and a.store is b.store


def refuse_write() -> NoReturn:
    raise InputError("a compressed weight cannot be changed: call autosparse.torch.restore(model) first")


def _refuse_gradient(*args: Any, **kwargs: Any) -> NoReturn:
    raise InputError("a compressed layer has no gradient: call autosparse.torch.restore(model) first")


def multiply(
    input: Any,
    weight: Any,
    bias: Any,
    geometry: Geometry | None,
    inputs_first: bool,
    activation: str | None = None,
) -> Any:
    """Return a layer's result, or `NotImplemented` if the kernels do not cover the call."""
    if type(weight) is not PackedWeight or is_transformed():
        return NotImplemented
    store = weight.store
    if store.inputs_first != inputs_first or not store.product:
        return NotImplemented
    if (dtype := result_dtype(input, bias, store.shape, store.dtype, geometry)) is None:
        return NotImplemented
    if not torch.is_grad_enabled() and not is_recorded():
        return store.product.run(input, bias, geometry, activation, dtype)
    anchor = _ANCHOR if store.was_trainable and torch.is_grad_enabled() else None
    result = packed_layer(input, weight.handle, bias, anchor, store.shape, flat_geometry(geometry), dtype)
    return ACTIVATIONS[activation](result)


with torch.inference_mode(False):
    _ANCHOR = torch.zeros((), device="cpu", requires_grad=True)  # so that a backward pass reaches the refusal


@define(
    "(Tensor X, Tensor handle, Tensor? bias, Tensor? anchor, int[] shape, int[] geometry, ScalarType dtype) "
    "-> Tensor",
    lambda X, handle, bias, anchor, shape, geometry, dtype: empty_result(
        X, shape, geometry_from(geometry), dtype
    ),
)
def packed_layer(X: Any, handle: Any, bias: Any, anchor: Any, shape: Any, geometry: Any, dtype: Any) -> Any:
    store = _stores.get(int(handle))
    if store is None or store.product is None:
        raise InputError(
            "this graph's compressed model is gone: export after autosparse.torch.restore(model)"
        )
    require_fit(X, bias, store.shape, geometry_from(geometry))
    return store.product.run(X, bias, geometry_from(geometry), None, dtype)


@define("(Tensor G, Tensor like) -> Tensor", lambda G, like: torch.empty_like(like))
def refused_gradient(G: Any, like: Any) -> NoReturn:
    """Raise when a backward pass runs, and not when a compiler traces it."""
    _refuse_gradient()


@gradient_of(packed_layer)
def _packed_layer(
    wanted: set[str], G: Any, X: Any, handle: Any, bias: Any, anchor: Any, *others: Any
) -> dict[str, Any]:
    arguments = {"X": X, "bias": bias, "anchor": anchor}
    return {name: refused_gradient(G, arguments[name]) for name in wanted}


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    return multiply(input, weight, bias, None, False)


def _addmm(input: Any, mat1: Any, mat2: Any, **others: Any) -> Any:
    return NotImplemented if others or mat1.dim() != 2 else multiply(mat1, mat2, input, None, True)


def _conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if type(weight) is not PackedWeight or groups != 1 or len(weight.store.shape) != 4:
        return NotImplemented
    return multiply(
        input, weight, bias, geometry_of(weight.store.shape[2:], stride, padding, dilation), False
    )


def _set_requires_grad(weight: Any, requires_grad: bool = True) -> Any:
    return _refuse_gradient() if requires_grad else NotImplemented


def _set_data(weight: Any, data: Any) -> None:
    """`Module.to` comes here, also when it has changed nothing."""
    if not _are_aliases(weight, data):
        refuse_write()


_HANDLERS: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    torch.addmm: _addmm,
    torch.conv2d: _conv2d,
    functional.multi_head_attention_forward: attention_with(functional.linear),
    torch.autograd.grad: _refuse_gradient,
    torch.Tensor.requires_grad_: _set_requires_grad,
    torch.Tensor.requires_grad.__set__: _set_requires_grad,
    torch.Tensor.share_memory_: lambda weight: weight,  # nothing can change it, and it has no storage
    torch.Tensor.data.__set__: _set_data,
    torch._has_compatible_shallow_copy_type: lambda weight, converted: True,
}
