"""Subclasses that reach a compressed weight's kernel sooner than torch's own modules do."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from autosparse.torch import masks
from autosparse.torch.compressed_layers import store_of
from autosparse.torch.layer_calls import geometry_of
from autosparse.torch.packed_weight import multiply


class PackedLinear(nn.Linear):
    """It skips torch's dispatch to the weight, which counts where a call has one token."""

    shortcut_of = nn.Linear

    def forward(self, input: Any) -> Any:
        weight, bias = self._parameters.get("weight"), self.bias
        result = multiply(input, weight, bias, None, False)
        return super().forward(input) if result is NotImplemented else result


class FusedSequential(nn.Sequential):
    """It runs an activation inside the kernel of the layer before it.

    It looks at its modules at every call, so they may be changed, hooked or called alone as before.
    """

    shortcut_of = nn.Sequential

    def forward(self, input: Any) -> Any:
        if (
            torch.is_grad_enabled()
            or torch.compiler.is_compiling()
            or nn.modules.module._has_any_global_hook()
        ):
            return super().forward(input)
        modules = list(self)
        while modules:
            layer = modules.pop(0)
            result = _fused(layer, modules[0], input) if modules else NotImplemented
            if result is NotImplemented:
                input = layer(input)
            else:
                input = result
                modules.pop(0)
        return input


def add_shortcuts(model: Any) -> None:
    for module in model.modules():
        if type(module) is nn.Sequential and any(_activation(*pair) for pair in pairwise(module)):
            module.__class__ = FusedSequential
        elif type(module) is nn.Linear and store_of(module, "weight"):
            module.__class__ = PackedLinear
        elif masks.is_gpt2_layer(module) and store_of(module, "weight"):
            from autosparse.torch.gpt2 import PackedConv1D

            if type(module) is PackedConv1D.shortcut_of:
                module.__class__ = PackedConv1D


def remove_shortcuts(model: Any) -> None:
    for module in model.modules():
        if original := vars(parametrize.type_before_parametrizations(module)).get("shortcut_of"):
            masks.set_class(module, original)


def _activation(layer: Any, after: Any) -> str | None:
    """Return the activation that follows the layer, if nothing could tell that the two are fused."""
    is_plain = type(layer) in (nn.Linear, PackedLinear) or (
        type(layer) is nn.Conv2d and layer.padding_mode == "zeros"
    )
    if not is_plain or after is None or not store_of(layer, "weight"):
        return None
    if any(m._forward_hooks or m._forward_pre_hooks or "forward" in vars(m) for m in (layer, after)):
        return None
    if type(after) is nn.GELU:
        return {"none": "gelu", "tanh": "gelu_tanh"}.get(after.approximate)
    return {nn.ReLU: "relu", nn.SiLU: "silu"}.get(type(after))


def _fused(layer: Any, after: Any, input: Any) -> Any:
    if not (activation := _activation(layer, after)):
        return NotImplemented
    geometry = None
    if type(layer) is nn.Conv2d:
        geometry = geometry_of(layer.kernel_size, layer.stride, layer.padding, layer.dilation)
    return multiply(input, layer.weight, layer.bias, geometry, False, activation)
