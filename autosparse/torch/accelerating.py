"""Finding a model's sparse layers, replacing them, and checking the result."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from autosparse import usage
from autosparse.errors import InputTypeError
from autosparse.search.portfolio import tune_together
from autosparse.torch.checking import difference, run_once, tensors_in, undisturbed
from autosparse.torch.linear import PrunedLinear
from autosparse.torch.sparse_buffers import SparseProducts, catch_products, is_caught, sparse_tensors_of

_NOT_CALLED = "the example did not call it"


@dataclass
class Layer:
    name: str
    kind: str
    replaced: bool
    reason: str


class Report(list[Layer]):
    def __str__(self) -> str:
        lines = (
            f"{'replaced' if x.replaced else 'skipped '} {x.name or '(model)'} ({x.kind}): {x.reason}"
            for x in self
        )
        return "\n".join(lines) or "no layer that autosparse knows"


def accelerate(model: Any, example_inputs: Any, *, budget: float | None = None, frozen: bool = False) -> Any:
    """Replace the model's sparse layers in place, and return it. `model.autosparse_report` says which.

    `example_inputs` is a tensor, a tuple of arguments, or a dict of them. With a `budget` of seconds, the
    kernels that it calls are tuned. `frozen` promises that no weight will be edited behind torch's back.
    """
    if not isinstance(model, torch.nn.Module):
        raise InputTypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    run = partial(run_once, model, example_inputs)
    report, trains = Report(), model.training
    with undisturbed(model):
        with torch.no_grad():
            expected, changes = _try_layers(model, run, report)
            undo = [change(frozen) for change in changes.values()]
            undo += [_off_the_fast_path(m).remove for m in model.modules() if _would_bypass(m)]
            if changes and (cause := difference(run, expected)):
                for step in undo:
                    step()
                for layer in (layer for layer in report if layer.name in changes):
                    layer.replaced, layer.reason = False, f"with all replaced, the model's {cause}"
        if budget is not None:
            tune_together(_uses(model, run, trains), budget)
    model.autosparse_report = report
    return model


def _would_bypass(module: Any) -> bool:
    """torch's encoder layer has a fast path that reads its linear layers' weights and never calls them."""
    is_encoder = isinstance(module, torch.nn.TransformerEncoderLayer) and not module._forward_pre_hooks
    return is_encoder and any(isinstance(child, PrunedLinear) for child in module.children())


def _off_the_fast_path(module: Any) -> Any:
    return module.register_forward_pre_hook(_do_nothing)  # any hook does that


def _do_nothing(module: Any, args: Any) -> None:
    pass


Change = Callable[[bool], Callable[[], Any]]  # takes `frozen`, and returns the way back


def _try_layers(model: Any, run: Callable[[], Any], report: Report) -> tuple[Any, dict[str, Change]]:
    """Run the model as it is, and each replacement beside its layer on that layer's own inputs."""
    replacements, changes = _replacements(), dict[str, Change]()
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            layer = Layer(name, type(module).__name__, False, _NOT_CALLED)
            if type(module) in replacements.values() or is_caught(module):
                layer.replaced, layer.reason = True, "it was already"
            elif kind := replacements.get(type(module)):
                layer.reason = kind.objection(module) or _NOT_CALLED
                if layer.reason is _NOT_CALLED:
                    changes[name] = partial(_swap, module, kind)
                    hooks.enter_context(
                        module.register_forward_hook(
                            partial(_try, layer, kind), with_kwargs=True, prepend=True
                        )
                    )
            elif isinstance(module, tuple(replacements)):
                layer.reason = "a subclass may compute something else"
            elif sparse_tensors_of(module):
                changes[name] = partial(_catch, module)
                hooks.enter_context(
                    module.register_forward_hook(
                        partial(_try_products, layer), with_kwargs=True, prepend=True
                    )
                )
            else:
                continue
            report.append(layer)
        expected = run()
    return expected, {
        layer.name: changes[layer.name] for layer in report if layer.replaced and layer.name in changes
    }


def _replacements() -> dict[type, Any]:
    if "torch_geometric" not in sys.modules:
        return {torch.nn.Linear: PrunedLinear}
    from autosparse.torch.pyg import REPLACEMENTS

    return {torch.nn.Linear: PrunedLinear, **REPLACEMENTS}


def _swap(module: Any, kind: type, frozen: bool) -> Callable[[], Any]:
    """The module keeps its parameters, buffers and hooks, so optimizers and the state_dict see no change."""
    original, module.__class__ = type(module), kind
    if frozen and kind is PrunedLinear:
        module.frozen = True
    return partial(object.__setattr__, module, "__class__", original)


def _catch(module: Any, frozen: bool) -> Callable[[], Any]:
    handles = catch_products(module)
    return lambda: [handle.remove() for handle in handles]


def _try(layer: Layer, kind: type, module: Any, args: Any, kwargs: Any, expected: Any) -> None:
    if layer.reason is not _NOT_CALLED and not layer.replaced:
        return
    undo = _swap(module, kind, False)
    try:
        with usage.recording() as uses:
            cause = difference(partial(module.forward, *args, **kwargs), expected)
    finally:
        undo()
    _judge(layer, cause, bool(uses), "the kernels do not cover the example's inputs")


def _try_products(layer: Layer, module: Any, args: Any, kwargs: Any, expected: Any) -> None:
    with SparseProducts() as products:
        cause = difference(partial(module.forward, *args, **kwargs), expected)
    _judge(layer, cause, products.calls > 0, "it multiplies no sparse tensor by a dense matrix")


def _judge(layer: Layer, cause: str | None, ran_a_kernel: bool, otherwise: str) -> None:
    layer.replaced = ran_a_kernel and not cause
    layer.reason = f"its {cause}" if cause else "its output matches" if ran_a_kernel else otherwise


def _uses(model: Any, run: Callable[[], Any], trains: bool) -> list[usage.Use]:
    """Of one call and, if the model is in training, its backward pass. No parameter's `grad` changes."""
    with usage.recording() as uses, torch.set_grad_enabled(trains):
        outputs = [output for output in tensors_in(run()) if output.requires_grad]
        if outputs and (parameters := [p for p in model.parameters() if p.requires_grad]):
            torch.autograd.grad(outputs, parameters, list(map(torch.ones_like, outputs)), allow_unused=True)
    return uses
