"""The replacement for a pruned `nn.Linear`, and what it shares with those for other pruned layers."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch.nn.utils import parametrize

from autosparse.runtime.torch_tensors import is_transformed, plain_address
from autosparse.torch import masks, tiled
from autosparse.torch.layer_calls import DTYPES
from autosparse.torch.layer_kernels import MAX_DENSITY
from autosparse.torch.pruned import pruned_linear


class PrunedLayer(torch.nn.Module):
    """A layer that runs on sparse kernels. Its only state is the original's parameters and buffers."""

    original: ClassVar[type]  # the class that it replaces
    dtypes: ClassVar[tuple[Any, ...]] = (*DTYPES, torch.float64)
    frozen = False

    @classmethod
    def reason_to_skip(cls, layer: Any) -> str | None:
        """Return the reason why the layer cannot be replaced, or None if it can."""
        if parametrize.type_before_parametrizations(layer) is not cls.original:
            return "a subclass may compute something else"
        weights = [(owner, name) for owner in layer.modules() for name in masks.weight_names(owner)]
        for owner, name in weights:
            if reason := masks.reason_not_to_pack(owner, name, cls.dtypes):
                return reason
        density = min(masks.density_of(*masks.weight_and_mask(owner, name)) for owner, name in weights)
        return (
            f"{density:.0%} of its weights are not zero, so dense is faster"
            if density > MAX_DENSITY
            else None
        )

    @classmethod
    def convert(cls, layer: Any) -> None:
        """Make the layer one of this class. Its parameters, buffers and hooks stay."""
        masks.set_class(layer, cls)

    def revert(self) -> None:
        """Give the layer its original class again."""
        if "weight_mask" in self._buffers:  # torch's pruning keeps the masked weight as an attribute
            self.__dict__["weight"] = masks.masked(*masks.weight_and_mask(self))
        self.__dict__.pop("frozen", None)
        masks.set_class(self, self.original)

    def linear(self, input: Any, weight: Any, mask: Any, bias: Any, inputs_first: bool = False) -> Any:
        """Return the product with a masked weight, or None if the kernels do not cover the call."""
        if weight is None or is_transformed():
            return None
        if (result := tiled.multiply(input, weight, mask, bias, None, inputs_first, self.frozen)) is not None:
            return result
        # Without a mask, training gives the zeros gradients too, and the weight soon becomes dense.
        regrows = mask is None and self.training and weight.requires_grad and torch.is_grad_enabled()
        is_plain = input.layout is torch.strided and input.dtype == weight.dtype and not input.is_nested
        if regrows or not is_plain or not weight.is_cpu or torch.is_autocast_enabled("cpu"):
            return None
        is_traced = torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing()
        run = pruned_linear if is_traced or not plain_address(torch, input) else pruned_linear.direct
        return run(input, weight, mask, bias, inputs_first, self.frozen)


class LazilyMasked(PrunedLayer):
    """A pruned layer with one weight, which is masked only when it is read. torch does so at every call."""

    @property
    def weight(self) -> Any:
        weight, mask = masks.weight_and_mask(self)
        if weight is None and "weight" not in self.__dict__:
            raise AttributeError("weight")
        return self.__dict__["weight"] if weight is None else masks.masked(weight, mask)

    @weight.setter
    def weight(self, value: Any) -> None:
        self.__dict__["weight"] = value

    @weight.deleter
    def weight(self) -> None:
        self.__dict__.pop("weight", None)

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        """Call the layer, and skip torch's pruning hook if that is its only hook."""
        has_hooks = (
            torch.nn.modules.module._has_any_global_hook() or self._forward_hooks or self._backward_hooks
        )
        hooks = self._forward_pre_hooks.values()
        if has_hooks or self._backward_pre_hooks or not all(masks.prunes(hook, "weight") for hook in hooks):
            return super()._call_impl(*args, **kwargs)
        return self.forward(*args, **kwargs)


class PrunedLinear(LazilyMasked, torch.nn.Linear):
    original = torch.nn.Linear

    def forward(self, input: Any) -> Any:
        if input.is_nested and input.layout is torch.strided and input.dim() == 3:
            sequences = input.unbind()  # nn.TransformerEncoder nests a padded batch
            tokens = self.forward(torch.cat(sequences))
            return torch.nested.as_nested_tensor(list(tokens.split([len(part) for part in sequences])))
        result = self.linear(input, *masks.weight_and_mask(self), self.bias)
        return super().forward(input) if result is None else result
