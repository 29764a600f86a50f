"""Where a layer keeps its weights, and the masks of `torch.nn.utils.prune` and `torch.ao.pruning`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.ao.pruning import FakeSparsity
from torch.nn.utils import parametrize, prune


def is_gpt2_layer(module: Any) -> bool:
    """Return whether it is the `Conv1D` of transformers: a linear layer whose weight has its inputs first."""
    utilities = sys.modules.get("transformers.pytorch_utils")
    return utilities is not None and isinstance(module, utilities.Conv1D)


def weight_names(module: Any) -> tuple[str, ...]:
    """Return the names of the module's own weights that a kernel could multiply by."""
    if isinstance(module, torch.nn.MultiheadAttention):
        is_joined = module._qkv_same_embed_dim
        return ("in_proj_weight",) if is_joined else ("q_proj_weight", "k_proj_weight", "v_proj_weight")
    return (
        ("weight",) if isinstance(module, torch.nn.Linear | torch.nn.Conv2d) or is_gpt2_layer(module) else ()
    )


def weight_and_mask(module: Any, name: str = "weight") -> tuple[Any, Any]:
    """Return the unmasked weight and its mask, if any. A weight that is computed in another way is None."""
    if name in module._parameters:
        return module._parameters[name], None
    if f"{name}_mask" in module._buffers:
        return module._parameters.get(f"{name}_orig"), module._buffers[f"{name}_mask"]
    if parametrize.is_parametrized(module, name):
        steps = module.parametrizations[name]
        if len(steps) == 1 and type(steps[0]) is FakeSparsity:
            return steps.original, steps[0].mask
    return None, None


class SparsifierKeys(NamedTuple):
    weight: str
    mask: str


def sparsifier_keys(module: Any, name: str, prefix: str) -> SparsifierKeys | None:
    """Return the keys in a `state_dict` of a weight that `torch.ao.pruning` masks, or None for any other."""
    if not parametrize.is_parametrized(module, name) or weight_and_mask(module, name)[1] is None:
        return None
    steps = f"{prefix}parametrizations.{name}"
    return SparsifierKeys(f"{steps}.original", f"{steps}.0.mask")


def is_under_mask(module: Any, name: str) -> bool:
    """Return whether this parameter is only what a layer's weight is computed from."""
    is_pruned = name.endswith("_orig") and f"{name.removesuffix('_orig')}_mask" in module._buffers
    return is_pruned or isinstance(module, parametrize.ParametrizationList)


def reason_not_to_pack(module: Any, name: str, dtypes: Sequence[Any]) -> str | None:
    """Return why no kernel can multiply by this weight, whatever its density, or None if one can."""
    weight, mask = weight_and_mask(module, name)
    if weight is None or (mask is not None and mask.shape != weight.shape):
        return "its weight is computed by a hook or a parametrization"
    if type(weight) is not torch.nn.Parameter or weight.layout is not torch.strided:
        return "its weight is not a plain dense parameter"
    if not weight.is_cpu or weight.dtype not in dtypes:
        return f"its weight is {weight.dtype} on {weight.device}"
    if getattr(module, "groups", 1) != 1:
        return "it is a grouped convolution"
    return None if weight.numel() else "its weight is empty"


def masked(weight: Any, mask: Any) -> Any:
    return weight if mask is None else weight * mask.to(weight.dtype)


def density_of(weight: Any, mask: Any = None) -> float:
    return float((weight if mask is None else mask).count_nonzero()) / max(weight.numel(), 1)


def prunes(hook: Any, name: str) -> bool:
    return isinstance(hook, prune.BasePruningMethod) and hook._tensor_name == name


def remove_mask(module: Any, name: str) -> str | None:
    """Remove a mask, if there is one, with the weight under it. Return its kind, for `add_mask`.

    torch's own functions would overwrite the weight, and edit a class that copies of the module share.
    """
    if name in module._parameters:
        return None
    if not parametrize.is_parametrized(module, name):
        del module._parameters[f"{name}_orig"], module._buffers[f"{name}_mask"]
        vars(module).pop(name, None)
        for key in [key for key, hook in module._forward_pre_hooks.items() if prunes(hook, name)]:
            del module._forward_pre_hooks[key]
        return "prune"
    original = parametrize.type_before_parametrizations(module)
    del module.parametrizations[name]
    if not module.parametrizations:
        del module.parametrizations
    set_class(module, original)
    return "parametrize"


def add_mask(module: Any, name: str, mask: Any, kind: str) -> None:
    if kind == "prune":
        prune.custom_from_mask(module, name, mask)
    else:
        parametrize.register_parametrization(module, name, FakeSparsity(mask.to(getattr(module, name).dtype)))


def set_class(module: Any, cls: type) -> None:
    """Change the module's class. A parametrized module gets a subclass of it, which is what torch expects."""
    if parametrize.is_parametrized(module):
        members = {
            key: member
            for key, member in vars(type(module)).items()
            if not isinstance(member, property) or key in module.parametrizations
        }
        cls = type(type(module).__name__, (cls,), members)
    module.__class__ = cls
