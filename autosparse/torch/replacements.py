"""The kinds of layer that `accelerate` replaces, each with how that is done and undone."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from autosparse.torch.attention import PrunedAttention
from autosparse.torch.convolution import PrunedConv2d
from autosparse.torch.linear import PrunedLayer, PrunedLinear
from autosparse.torch.masks import is_gpt2_layer
from autosparse.torch.sparse_buffers import intercept_products, is_intercepted, stop_intercepting


@dataclass(frozen=True)
class Replacement:
    """Each function takes the layer. `convert` and `revert` change it in place, and keep its parameters."""

    convert: Callable[[Any], None]
    revert: Callable[[Any], None]
    reason_to_skip: Callable[[Any], str | None] = lambda layer: None
    remark: Callable[[Any], str | None] = lambda layer: None  # on what its latest call left to torch


PRODUCTS = Replacement(intercept_products, stop_intercepting)


def replacement_for(module: Any) -> Replacement | None:
    """Return the replacement for a module of this class, if there is one."""
    if pruned := _pruned_class(module):
        return Replacement(pruned.convert, pruned.revert, pruned.reason_to_skip)
    pyg = sys.modules.get("torch_geometric.nn")
    if pyg is None or not isinstance(module, pyg.MessagePassing):
        return None
    from autosparse.torch.message_passing import layers

    return Replacement(layers.convert, layers.revert, layers.reason_to_skip, layers.remark)


def _pruned_class(module: Any) -> type[PrunedLayer] | None:
    if is_gpt2_layer(module):
        from autosparse.torch.gpt2 import PrunedConv1D

        return PrunedConv1D
    if type(module) is torch.nn.modules.linear.NonDynamicallyQuantizableLinear:  # attention never calls it
        return None
    classes = PrunedLinear, PrunedConv2d, PrunedAttention
    return next((pruned for pruned in classes if isinstance(module, pruned.original)), None)


def replacement_in(module: Any) -> Replacement | None:
    """Return the replacement that the module has been given, if any."""
    if is_intercepted(module):
        return PRODUCTS
    is_converted = isinstance(module, PrunedLayer) or "original_class" in vars(type(module))
    return replacement_for(module) if is_converted else None
