"""Running an activation inside the kernel of the compressed layer before it."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from torch import nn

from autosparse.torch.compressed_layers import store_of
from autosparse.torch.layer_calls import geometry_of
from autosparse.torch.packed_weight import multiply


class FusedSequential(nn.Sequential):
    """It looks at its modules at every call, so they may be changed, hooked or called alone as before."""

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


def fuse_activations(model: Any) -> None:
    for module in model.modules():
        if type(module) is nn.Sequential and any(_activation(*pair) for pair in pairwise(module)):
            module.__class__ = FusedSequential


def unfuse_activations(model: Any) -> None:
    for module in model.modules():
        if type(module) is FusedSequential:
            module.__class__ = nn.Sequential


def _activation(layer: Any, after: Any) -> str | None:
    """Return the activation that follows the layer, if nothing could tell that the two are fused."""
    is_plain = type(layer) is nn.Linear or (type(layer) is nn.Conv2d and layer.padding_mode == "zeros")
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
