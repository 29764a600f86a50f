"""The replacement for a pruned `nn.Linear`."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.utils.prune import BasePruningMethod

from autosparse.runtime.torch_tensors import is_transformed, plain_address
from autosparse.torch.pruned import MAX_DENSITY, masked, pruned_linear

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class PrunedLinear(torch.nn.Linear):
    """A linear layer that runs on sparse kernels. Its only state is the original's parameters and buffers."""

    frozen = False

    @staticmethod
    def reason_to_skip(layer: Any) -> str | None:
        """Return the reason why the layer cannot be replaced, or None if it can."""
        if type(layer) is not torch.nn.Linear:
            return "a subclass may compute something else"
        if layer.weight.device.type != "cpu" or layer.weight.dtype not in _FLOATS:
            return f"its weight is {layer.weight.dtype} on {layer.weight.device}"
        if "weight" not in layer._parameters and "weight_mask" not in layer._buffers:
            return "its weight is computed by a hook"
        kept = layer._buffers.get("weight_mask", layer.weight).count_nonzero()
        density = float(kept) / max(layer.weight.numel(), 1)
        if density > MAX_DENSITY:
            return f"{density:.0%} of its weights are not zero, so dense is faster"
        return None

    @classmethod
    def convert(cls, layer: Any) -> None:
        """Make the layer one of this class. Its parameters, buffers and hooks stay."""
        layer.__class__ = cls

    def revert(self) -> None:
        """Make the layer an `nn.Linear` again."""
        weight, mask = self._weight_and_mask()
        if mask is not None:  # torch's pruning keeps the masked weight as an attribute
            self.weight = masked(weight, mask)
        self.__dict__.pop("frozen", None)
        self.__class__ = torch.nn.Linear

    def forward(self, input: Any) -> Any:
        weight, mask = self._weight_and_mask()
        if weight is None or is_transformed():
            return super().forward(input)
        # Without a mask, training gives the zeros gradients too, and the weight soon becomes dense.
        regrows = mask is None and self.training and weight.requires_grad and torch.is_grad_enabled()
        plain = input.layout is torch.strided and input.dtype == weight.dtype
        if input.is_nested and input.dim() != 3:
            plain = False
        if regrows or not plain or weight.device.type != "cpu" or torch.is_autocast_enabled("cpu"):
            return super().forward(input)
        if not input.is_nested:
            return self._multiply(input, weight, mask)
        sequences = input.unbind()  # nn.TransformerEncoder nests a padded batch
        tokens = self._multiply(torch.cat(sequences), weight, mask)
        return torch.nested.as_nested_tensor(list(tokens.split([len(part) for part in sequences])))

    def _multiply(self, input: Any, weight: Any, mask: Any) -> Any:
        is_traced = torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing()
        run = pruned_linear if is_traced or not plain_address(torch, input) else pruned_linear.direct
        return run(input, weight, mask, self.bias, False, self.frozen)

    def _weight_and_mask(self) -> tuple[Any, Any]:
        """Return the unmasked weight and its pruning mask. Either may be None."""
        if "weight_mask" in self._buffers and "weight_orig" in self._parameters:
            return self._parameters["weight_orig"], self._buffers["weight_mask"]
        return self._parameters.get("weight"), None

    @property
    def weight(self) -> Any:
        """The masked weight.

        It is computed only when read, whereas torch's hook computes it at every call.
        """
        weight, mask = self._weight_and_mask()
        if weight is None and "weight" not in vars(self):
            raise AttributeError("weight")
        return vars(self)["weight"] if weight is None else masked(weight, mask)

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
        if has_hooks or self._backward_pre_hooks or not all(map(_prunes_weight, hooks)):
            return super()._call_impl(*args, **kwargs)
        return self.forward(*args, **kwargs)


def _prunes_weight(hook: Any) -> bool:
    return isinstance(hook, BasePruningMethod) and hook._tensor_name == "weight"
