"""Replacing a model's weights by packed ones, for inference."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from autosparse.errors import InputError
from autosparse.measure.limits import Limits
from autosparse.torch import layer_tuning, masks, timing
from autosparse.torch.accelerating import require_module
from autosparse.torch.checking import outputs_of
from autosparse.torch.compressed_layers import Owner, Slot, new_store, slots_of
from autosparse.torch.example import Example
from autosparse.torch.layer_calls import DTYPES
from autosparse.torch.layer_kernels import MAX_DENSITY, DenseKernel, SparseKernel
from autosparse.torch.overrides import add_overrides
from autosparse.torch.packed_weight import Store, parameter_for
from autosparse.torch.report import Layer, Report
from autosparse.torch.selection import undo
from autosparse.torch.shortcuts import add_shortcuts

PRECISIONS = (None, "bfloat16", "int8")

_MOST_INT8_INPUTS = 2**31 // (127 * 127)  # whose products still add up in 32 bits


class CompressionReport(Report):
    """A report that also has what `compress` did to the output and to the weights' memory."""

    error: float | None = None  # the norm of an output's change over its own norm, for the worst output
    bytes_before = 0  # of the weights that were replaced, without their masks
    bytes_after = 0

    def __str__(self) -> str:
        lines = [super().__str__()]
        if self.bytes_before:
            before, after = self.bytes_before, self.bytes_after
            lines.append(f"memory of those weights: {after / 1e6:.3g} MB, from {before / 1e6:.3g} MB")
        if self.error is not None:
            lines.append(f"relative error of the output: {self.error:.2g}")
        return "\n".join(lines)


def compress(
    model: Any,
    example_inputs: Any,
    precision: str | None = None,
    budget: float | None = None,
    *,
    method: str = "forward",
    measure: bool = True,
) -> Any:
    """Pack the model's weights in place, for inference, and return it. `model.autosparse_report` says which.

    The packed weights become the only copy, and cannot be written or trained until `restore`. `precision`
    rounds the weights and each layer's input to "int8" or "bfloat16". Each layer gets the sparse or the dense
    kernel, whichever is faster on the example or, unless `measure`, usual at its density. The other arguments
    are those of `accelerate`. If anything is raised, the model is left as it was.
    """
    require_module(model)
    if precision not in PRECISIONS:
        raise InputError(f"precision must be None, 'bfloat16' or 'int8', got {precision!r}")
    Limits(0, budget, None)  # refuses a budget that is not a positive number
    if any(slots_of(module) for module in model.modules()):
        raise InputError("the model is compressed already: call autosparse.torch.restore(model) first")
    with Example(model, example_inputs, method) as example, torch.no_grad():
        compression = _Compression(example, precision)
        compression.pack()
        if measure:
            compression.choose_kernels()
        if budget is not None:
            layer_tuning.tune_layers(example.run, layer_tuning.sparse_products(example.run), budget)
        model.autosparse_report = report = compression.finish(measure)
        if not any(layer.replaced for layer in report):
            warnings.warn(f"autosparse compressed no layer:\n{report}", stacklevel=2)
    return model


@dataclass
class _Weight:
    """A weight that is to be compressed, with its line of the report and each place that holds it."""

    layer: Layer
    store: Store
    density: float
    owners: list[Owner]


class _Compression:
    def __init__(self, example: Example, precision: str | None) -> None:
        self._example, self._model, self._precision = example, example.model, precision
        self._report, self._expected = CompressionReport(), list[Any]()
        self._slots: list[Owner] = []
        self._tied_to: dict[Owner, Owner] = {}
        self._weights: list[_Weight] = []
        owners = defaultdict(list)  # of each parameter, where it has no mask
        for module in self._model.modules():
            for name, parameter in module._parameters.items():
                if not masks.is_under_mask(module, name):
                    owners[parameter].append((module, name))
        for path, module in self._model.named_modules():
            for name in masks.weight_names(module):
                weight, mask = masks.weight_and_mask(module, name)
                if weight is not None and owners[weight]:
                    first, *others = owners[weight]
                    self._tied_to |= dict.fromkeys(others if mask is None else [(module, name)], first)
                self._consider(path, module, name, owners[weight] if mask is None else [(module, name)])

    def _consider(self, path: str, module: Any, name: str, owners: list[Owner]) -> None:
        label = path if name == "weight" else f"{path}.{name}".lstrip(".")
        self._report.append(layer := Layer(label, type(module).__name__, False, ""))
        self._slots.append((module, name))
        if reason := masks.reason_not_to_pack(module, name, DTYPES):
            layer.reason = reason
            return
        weight, mask = masks.weight_and_mask(module, name)
        store = new_store(module, name, self._precision)
        if self._precision == "int8" and math.prod(store.shape[1:]) > _MOST_INT8_INPUTS:
            layer.reason = "it has too many inputs to sum in 32 bits"
            return
        density = masks.density_of(masks.masked(weight, mask))
        has_dense_kernel = self._precision == "bfloat16" or (self._precision == "int8" and weight.dim() == 2)
        if density > MAX_DENSITY and not has_dense_kernel:
            layer.reason = f"{density:.0%} of its weights are not zero, so dense is faster"
        elif first := next((other for other in self._weights if (module, name) in other.owners), None):
            layer.replaced, layer.reason = True, f"it shares the weight of {first.layer.name}"
        else:
            store.exact = masks.masked(weight, mask).detach()
            self._weights.append(_Weight(layer, store, density, owners))

    def pack(self) -> None:
        """Pack the weights, and keep a dense copy of those that the model also reads in another way."""
        self._apply()
        self._expected = self._outputs()  # no store has a kernel yet
        for weight in self._weights:
            weight.store.pack(weight.store.rounded())
            weight.store.is_read = False
        self._example.run()
        for weight in self._weights:
            is_tied = any(name not in masks.weight_names(module) for module, name in weight.owners)
            weight.store.exact = weight.store.exact.clone() if is_tied or weight.store.is_read else None

    def choose_kernels(self) -> None:
        """Time the sparse and the dense kernels inside the model, and give each weight the faster."""
        sparse, dense, layers = {}, {}, {}
        for weight in self._weights:
            if product := weight.store.product:
                rounded, kernel, layers[product] = weight.store.rounded(), product.kernel, weight.layer
                sparse[product] = kernel if isinstance(kernel, SparseKernel) else SparseKernel.of(rounded)
                dense[product] = DenseKernel(rounded)
        usual = {product: product.kernel for product in layers}
        if not usual:
            return
        ours, theirs = layer_tuning.race(self._example.run, sparse, dense)
        for product, layer in layers.items():
            product.kernel = usual[product]
            if product in ours:
                ratio = theirs[product] / ours[product]
                product.kernel = sparse[product] if ratio >= 1 else dense[product]
                layer.remark = f"the sparse one has {ratio:.2f}x the dense one's speed"

    def finish(self, measure: bool) -> CompressionReport:
        """Fill in the report, and leave the model compressed but otherwise as it was."""
        report = self._report
        self._example.reset()
        if self._weights:
            self._apply()
            report.error = _relative_error(self._outputs(), self._expected)
            self._example.reset()
            report.gain = timing.gain(self._model, self._apply, self._example.time_step) if measure else None
        self._apply()
        for weight in self._weights:
            store, layer = weight.store, weight.layer
            assert store.product
            precision = self._precision or str(store.dtype).removeprefix("torch.")
            layer.replaced = True
            layer.reason = (
                f"{weight.density:.0%} not zero, on the {store.product.kernel.kind} {precision} kernel"
            )
            if store.exact is not None:
                layer.reason += "; the model also reads its weight, so the dense one is kept"
            report.bytes_before += math.prod(store.shape) * store.dtype.itemsize
            report.bytes_after += store.nbytes
        return report

    def _outputs(self) -> list[Any]:
        """Return the example's outputs, and its first `forward`'s, since `generate` gives only tokens."""
        first: list[Any] = []

        def record(module: Any, args: Any, result: Any) -> None:
            if not first:
                first.extend(outputs_of(result))

        with self._model.register_forward_hook(record):
            result = self._example.run()
        return first + outputs_of(result)

    def _apply(self) -> None:
        for module, _ in self._slots:
            undo(module)
        tied = [owner for weight in self._weights for owner in weight.owners] + list(self._tied_to)
        masked = [(module, name) for module in self._model.modules() for name in _masked_names(module)]
        slots = {
            owner: Slot.added_to(*owner, self._precision, self._tied_to.get(owner))
            for owner in dict.fromkeys(self._slots + tied + masked)
        }
        for weight in self._weights:
            parameter = parameter_for(weight.store)
            for module, name in weight.owners:
                slots[module, name].fill(module, parameter)
        add_shortcuts(self._model)
        add_overrides(self._model)


def _masked_names(module: Any) -> list[str]:
    """Return the names of all that the module masks, such as an embedding or a bias."""
    names = [
        *(name.removesuffix("_mask") for name in module._buffers),
        *module._modules.get("parametrizations", ()),
    ]
    return [name for name in names if masks.weight_and_mask(module, name)[1] is not None]


def _relative_error(actual: list[Any], expected: list[Any]) -> float | None:
    """Return None if there is no floating-point output to compare."""
    errors = []
    for ours, theirs in zip(actual, expected, strict=False):
        if theirs.is_floating_point() and ours.shape == theirs.shape:
            ours, theirs = (tensor[theirs.isfinite()].double() for tensor in (ours, theirs))
            if norm := float(theirs.norm()):
                errors.append(float((ours - theirs).norm().nan_to_num(math.inf)) / norm)
    return max(errors, default=None)
