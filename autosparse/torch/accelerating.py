"""Finding a model's sparse layers, replacing them, and checking the result."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from autosparse.dispatch import usage
from autosparse.errors import AutosparseError, InputError, InputTypeError
from autosparse.search.portfolio import tune_together
from autosparse.torch import timing
from autosparse.torch.checking import Comparison, LayerCheck, outputs_of
from autosparse.torch.linear import PrunedLinear
from autosparse.torch.nested_objects import copy_of, has_sparse_tensors, tensors_in
from autosparse.torch.replacements import PRODUCTS, Replacement, replacement_for, replacement_in
from autosparse.torch.report import Layer, Report
from autosparse.torch.snapshot import RandomState, Snapshot
from autosparse.torch.sparse_buffers import ProductCallers, holds_sparse_tensors

_LEAST_GAIN = 1.05  # a smaller one may be noise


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
    behind torch's back. A replacement stays only if it is faster on the example, unless `measure` is false.
    Lazy modules are initialised. If anything is raised, the model is left as it was.
    """
    _require_module(model)
    if not isinstance(method, str) or not callable(getattr(model, method, None)):
        raise InputError(f"method must name a method of the model, got {method!r}")
    run = partial(_run, model, method, example_inputs)
    original = Snapshot(model)
    try:
        start = Snapshot(model) if _initialise_lazy_modules(model, run, original) else original
        multiplying = _product_callers(model, run, start) if has_sparse_tensors(example_inputs) else set()
        report, checks = _find_layers(model, multiplying)
        accepted = _check_layers(model, run, start, report, checks, frozen)
        if budget is not None:
            _replace(model, accepted, frozen)
            tune_together(_uses(model, run), budget)
            start.restore()
        if measure and accepted:
            accepted = _keep_faster(model, run, start, report, checks, frozen)
        _replace(model, accepted, frozen)
        model.autosparse_report = report
        if not any(layer.replaced for layer in report):
            warnings.warn(f"autosparse replaced no layer:\n{report}", stacklevel=2)
    except BaseException:
        original.restore()
        raise
    return model


def restore(model: Any) -> Any:
    """Put back the layers that `accelerate` replaced, in place, and return the model. Its weights stay."""
    _require_module(model)
    for module in model.modules():
        if replacement := replacement_in(module):
            replacement.revert(module)
        for key in [key for key, hook in module._forward_pre_hooks.items() if hook is _do_nothing]:
            del module._forward_pre_hooks[key]
        vars(module).pop("autosparse_report", None)
    return model


def _require_module(model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise InputTypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _run(model: Any, method: str, example: Any) -> Any:
    """Call the model eagerly in eval mode, on a copy of the example."""
    model.eval()
    example, call = copy_of(example), model if method == "forward" else getattr(model, method)
    # Compiled code would skip the checks' hooks. Setting the stance imports the compiler, which is slow.
    may_be_compiled = "torch._dynamo" in sys.modules
    with torch.compiler.set_stance("force_eager") if may_be_compiled else nullcontext():
        if isinstance(example, Mapping):
            return call(**example)
        return call(*example) if type(example) in (tuple, list) else call(example)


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


@torch.no_grad()
def _product_callers(model: Any, run: Callable[[], Any], start: Snapshot) -> set[Any]:
    with ProductCallers(model) as callers:
        run()
    start.restore()
    return callers.found


def _find_layers(model: Any, multiplying: set[Any]) -> tuple[Report, dict[str, LayerCheck]]:
    """Return a report on the layers of known kinds, and by name a check for each that may be replaced."""
    report, checks = Report(), {}
    for name, module in model.named_modules():
        layer = Layer(name, type(module).__name__, False, "")
        replacement: Replacement | None = replacement_for(module)
        if not replacement and (module in multiplying or holds_sparse_tensors(module)):
            replacement = PRODUCTS
        if replacement_in(module):
            layer.replaced, layer.reason = True, "it was replaced earlier"
        elif not replacement:
            continue
        elif reason_to_skip := replacement.reason_to_skip(module):
            layer.reason = reason_to_skip
        else:
            checks[name] = LayerCheck(module, replacement)
        report.append(layer)
    return report, checks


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
            if check.passed:
                layer.remark = check.replacement.remark(check.module)
            if check.passed and cause:
                layer.replaced, layer.reason = False, f"with all replaced, the model's {cause}"
    return [] if cause else accepted


def _keep_faster(
    model: Any,
    run: Callable[[], Any],
    start: Snapshot,
    report: Report,
    checks: dict[str, LayerCheck],
    frozen: bool,
) -> list[LayerCheck]:
    """Time each replacement against its layer, and then the whole model. Return those that are faster."""
    layers = {layer.name: layer for layer in report if layer.replaced and layer.name in checks}
    report.with_backward = with_backward = model.training
    with torch.set_grad_enabled(with_backward):
        calls = timing.record_calls([checks[name].module for name in layers], run)
        start.restore()
        for name, layer in layers.items():
            check = checks[name]
            replace = partial(_replace, check.module, [check], frozen)
            step = partial(timing.time_calls, check.module, calls.pop(check.module))
            layer.gain = timing.gain(check.module, replace, step)
            if layer.gain < _LEAST_GAIN:
                layer.replaced = False
                layer.reason = "it is not clearly faster; give an example of full size, or measure=False"
        faster = [checks[name] for name, layer in layers.items() if layer.replaced]
        if list(layers) == [""] and faster:
            report.gain = layers[""].gain
        elif faster:
            replace = partial(_replace, model, faster, frozen)
            report.gain = timing.gain(model, replace, partial(timing.time_step, model, run))
    start.restore()
    return faster


def _replace(model: Any, accepted: Sequence[LayerCheck], frozen: bool) -> None:
    """Convert the accepted layers, and give `frozen` to every pruned layer, also those of an earlier call."""
    for check in accepted:
        check.replacement.convert(check.module)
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
