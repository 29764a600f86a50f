"""The methods of a model and of its parts that must know that its weights are compressed."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from autosparse.torch.compressed_layers import saving_dense
from autosparse.torch.packed_weight import PackedWeight, refuse_write


def _apply(model: Any, convert: Callable[[Any], Any], recurse: bool = True) -> Any:
    """Refuse `to` or `half` at once. torch would convert each parameter that comes before a packed one."""
    for dtype in {weight.dtype for weight in model.parameters(recurse) if isinstance(weight, PackedWeight)}:
        converted = convert(torch.empty(0, dtype=dtype, device="cpu"))
        if converted.dtype != dtype or not converted.is_cpu:
            refuse_write()
    return type(model)._apply(model, convert, recurse)


def _save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Save a model of transformers with dense weights, which are all that `from_pretrained` can read."""
    with saving_dense():
        return type(model).save_pretrained(model, *args, **kwargs)


def add_overrides(model: Any) -> None:
    for module in model.modules():
        vars(module)["_apply"] = partial(_apply, module)
        if hasattr(type(module), "save_pretrained"):
            vars(module)["save_pretrained"] = partial(_save_pretrained, module)


def remove_overrides(model: Any) -> None:
    for module in model.modules():
        for name, override in (("_apply", _apply), ("save_pretrained", _save_pretrained)):
            if getattr(vars(module).get(name), "func", None) is override:
                del vars(module)[name]
