"""Finding a model's sparse layers, replacing them, and checking the result."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from autosparse.dispatch import usage
from autosparse.errors import AutosparseError, InputTypeError
from autosparse.search.portfolio import tune_together
from autosparse.torch.checking import Comparison, LayerCheck, outputs_of
from autosparse.torch.linear import PrunedLinear
from autosparse.torch.nested_objects import copy_of, tensors_in
from autosparse.torch.snapshot import RandomState, Snapshot
from autosparse.torch.sparse_buffers import intercept_products, is_intercepted, sparse_tensors_of


@dataclass
class Layer:
    """One line of the report: a layer, whether it was replaced, and why."""

    name: str
    kind: str
    replaced: bool
    reason: str


class Report(list[Layer]):
    """The layers that `accelerate` considered, which prints as one line for each."""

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
    Lazy modules are initialised. If anything is raised, the model is left as it was.
    """
    if not isinstance(model, torch.nn.Module):
        raise InputTypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    run = partial(_run, model, example_inputs)
    original = Snapshot(model)
    try:
        start = Snapshot(model) if _initialise_lazy_modules(model, run, original) else original
        report, checks = _find_layers(model)
        accepted = _check_layers(model, run, start, report, checks, frozen)
        if budget is not None:
            _replace(model, accepted, frozen)
            tune_together(_uses(model, run), budget)
            start.restore()
        _replace(model, accepted, frozen)
        model.autosparse_report = report
    except BaseException:
        original.restore()
        raise
    return model


def _run(model: Any, example: Any) -> Any:
    """Call the model eagerly in eval mode, on a copy of the example."""
    model.eval()
    example = copy_of(example)
    # Compiled code would skip the checks' hooks. Setting the stance imports the compiler, which is slow.
    may_be_compiled = "torch._dynamo" in sys.modules
    with torch.compiler.set_stance("force_eager") if may_be_compiled else nullcontext():
        if isinstance(example, Mapping):
            return model(**example)
        return model(*example) if type(example) in (tuple, list) else model(example)


def _initialise_lazy_modules(model: Any, run: Callable[[], Any], original: Snapshot) -> bool:
    """Let lazy modules draw their weights from the caller's random stream, and return whether any did."""
    lazy = [module for module in model.modules() if _has_lazy_tensors(module)]
    if not lazy:
        return False
    modes = [(module, module.training) for module in lazy]
    with torch.no_grad():
        run()
    for module, training in modes:
        module.training = training
    initialised = [module for module in lazy if not _has_lazy_tensors(module)]
    random_state = RandomState()
    original.restore(keep=initialised)
    if initialised:
        random_state.restore()
    return bool(initialised)


def _has_lazy_tensors(module: Any) -> bool:
    return any(map(is_lazy, (*module._parameters.values(), *module._buffers.values())))


def _find_layers(model: Any) -> tuple[Report, dict[str, LayerCheck]]:
    """Return a report on the layers of known kinds, and by name a check for each that may be replaced."""
    replacements, report, checks = _replacements(), Report(), {}
    for name, module in model.named_modules():
        layer = Layer(name, type(module).__name__, False, "")
        if type(module) in replacements.values() or is_intercepted(module):
            layer.replaced, layer.reason = True, "it was replaced earlier"
        elif kind := replacements.get(type(module)):
            if reason_to_skip := kind.reason_to_skip(module):
                layer.reason = reason_to_skip
            else:
                checks[name] = LayerCheck(module, kind.convert)
        elif isinstance(module, tuple(replacements)):
            layer.reason = "a subclass may compute something else"
        elif sparse_tensors_of(module):
            checks[name] = LayerCheck(module, intercept_products)
        else:
            continue
        report.append(layer)
    return report, checks


def _replacements() -> dict[type, Any]:
    if "torch_geometric" not in sys.modules:
        return {torch.nn.Linear: PrunedLinear}
    from autosparse.torch.pyg import REPLACEMENTS

    return {torch.nn.Linear: PrunedLinear, **REPLACEMENTS}


@torch.no_grad()
def _check_layers(
    model: Any,
    run: Callable[[], Any],
    start: Snapshot,
    report: Report,
    checks: dict[str, LayerCheck],
    frozen: bool,
) -> list[LayerCheck]:
    """Check each replacement and then all together. Fill in the report, and return those that passed."""
    expected = outputs_of(run())
    start.restore()
    if not checks:
        return []

    comparison = Comparison()
    for check in checks.values():
        check.attach(comparison)
    comparison.watch(model)
    run()
    start.restore()

    accepted = [check for check in checks.values() if check.passed]
    cause = None
    if accepted:
        _replace(model, accepted, frozen)
        try:
            cause = comparison.difference(outputs_of(run()), expected)
        except AutosparseError as error:
            cause = f"call failed: {error}"
        start.restore()

    for layer in report:
        if layer.name in checks:
            check = checks[layer.name]
            layer.replaced, layer.reason = check.passed, check.reason
            if check.passed and cause:
                layer.replaced, layer.reason = False, f"with all replaced, the model's {cause}"
    return [] if cause else accepted


def _replace(model: Any, accepted: Sequence[LayerCheck], frozen: bool) -> None:
    """Convert the accepted layers, and give `frozen` to every pruned layer, also those of an earlier call."""
    for check in accepted:
        check.convert(check.module)
    for module in model.modules():
        if isinstance(module, PrunedLinear):
            module.frozen = frozen
        if _would_bypass(module):
            module.register_forward_pre_hook(_do_nothing)  # any hook turns the fast path off


def _would_bypass(module: Any) -> bool:
    """Return whether this is an encoder layer whose fast path would skip its pruned layers' calls."""
    return (
        isinstance(module, torch.nn.TransformerEncoderLayer)
        and _do_nothing not in module._forward_pre_hooks.values()
        and any(isinstance(child, PrunedLinear) for child in module.children())
    )


def _do_nothing(module: Any, args: Any) -> None:
    pass


def _uses(model: Any, run: Callable[[], Any]) -> list[usage.WorkloadCost]:
    """Record the kernels of one call and, in training, of its backward pass. No `grad` changes."""
    with usage.recording() as uses, torch.set_grad_enabled(model.training):
        outputs = [output for output in tensors_in(run()) if output.requires_grad]
        parameters = [p for p in model.parameters() if p.requires_grad and not is_lazy(p)]
        if outputs and parameters:
            torch.autograd.grad(outputs, parameters, list(map(torch.ones_like, outputs)), allow_unused=True)
    return uses
