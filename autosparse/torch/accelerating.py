"""Replacing a model's sparse layers, and putting the original ones back."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from autosparse.errors import InputTypeError
from autosparse.torch.compressed_layers import decompress
from autosparse.torch.example import Example
from autosparse.torch.overrides import remove_overrides
from autosparse.torch.selection import Selection, undo
from autosparse.torch.shortcuts import remove_shortcuts


def accelerate(
    model: Any,
    example_inputs: Any,
    *,
    method: str = "forward",
    budget: float | None = None,
    frozen: bool = False,
    measure: bool = True,
) -> Any:
    """Replace the model's sparse layers in place, and return it. `model.autosparse_report` says which.

    `example_inputs` is a tensor, a tuple of arguments, or a dict of them, for the model's `method`. With a
    `budget` of seconds, the kernels that it calls are tuned. `frozen` promises that no weight will be edited
    behind torch's back. A replacement or a tuned kernel stays only if it is faster on the example, unless
    `measure` is false. Lazy modules are initialised. If anything is raised, the model is left as it was.
    """
    require_module(model)
    with Example(model, example_inputs, method) as example:
        selection = Selection(example, frozen)
        selection.keep_correct()
        if budget is not None:
            selection.apply()
            example.tune(budget, measure)
            example.reset()
        if measure:
            selection.keep_faster()
        selection.apply()
        model.autosparse_report = report = selection.report
        if not any(layer.replaced for layer in report):
            warnings.warn(f"autosparse replaced no layer:\n{report}", stacklevel=2)
    return model


def restore(model: Any) -> Any:
    """Put back the layers that `accelerate` or `compress` replaced, in place, and return the model."""
    require_module(model)
    remove_shortcuts(model)
    remove_overrides(model)
    decompress(model)
    for module in model.modules():
        undo(module)
        vars(module).pop("autosparse_report", None)
    return model


def require_module(model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise InputTypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
