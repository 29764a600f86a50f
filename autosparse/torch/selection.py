"""Choosing the layers of a model to replace: those whose replacement is right, and faster."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from autosparse.errors import AutosparseError
from autosparse.torch import timing
from autosparse.torch.checking import Comparison, LayerCheck, outputs_of
from autosparse.torch.example import Example
from autosparse.torch.linear import PrunedLayer
from autosparse.torch.replacements import PRODUCTS, replacement_for, replacement_in
from autosparse.torch.report import Layer, Report
from autosparse.torch.sparse_buffers import holds_sparse_tensors

_LEAST_GAIN = 1.05  # a smaller one may be noise


class Selection:
    """The layers that are still to be replaced, with a report on all those of known kinds.

    Each `keep_` method narrows them down, and leaves the model as it was. Only `apply` changes it.
    """

    def __init__(self, example: Example, frozen: bool) -> None:
        self.report = Report()
        self._example, self._model, self._frozen = example, example.model, frozen
        self._candidates: list[tuple[Layer, LayerCheck]] = []
        multiplying = example.product_callers()
        for name, module in self._model.named_modules():
            replacement = replacement_for(module)
            if not replacement and (module in multiplying or holds_sparse_tensors(module)):
                replacement = PRODUCTS
            layer = Layer(name, type(module).__name__, False, "")
            if replacement_in(module):
                layer.replaced, layer.reason = True, "it was replaced earlier"
            elif not replacement:
                continue
            elif reason_to_skip := replacement.reason_to_skip(module):
                layer.reason = reason_to_skip
            else:
                self._candidates.append((layer, LayerCheck(module, replacement)))
            self.report.append(layer)

    @torch.no_grad()
    def keep_correct(self) -> None:
        """Check each replacement against its layer, and then all together against the model."""
        expected = outputs_of(self._example.run())
        self._example.reset()
        if not self._candidates:
            return

        comparison = Comparison()
        for _, check in self._candidates:
            check.attach(comparison)
        comparison.watch(self._model)
        self._example.run()
        self._example.reset()
        for layer, check in self._candidates:
            layer.replaced, layer.reason = check.passed, check.reason

        if not self._kept:
            return
        cause = self._difference_with_all_replaced(comparison, expected)
        for layer, check in self._kept:
            layer.remark = check.replacement.remark(check.module)
            if cause:
                layer.replaced, layer.reason = False, f"with all replaced, the model's {cause}"

    def keep_faster(self) -> None:
        """Time each replacement against its layer, and then the whole model."""
        timed = self._kept
        if not timed:
            return
        self.report.with_backward = self._model.training
        with torch.set_grad_enabled(self._model.training):
            calls = timing.record_calls([check.module for _, check in timed], self._example.run)
            self._example.reset()
            for layer, check in timed:
                step = partial(timing.time_calls, check.module, calls.pop(check.module))
                layer.gain = timing.gain(check.module, partial(self._replace, check.module, [check]), step)
                if layer.gain < _LEAST_GAIN:
                    layer.replaced = False
                    layer.reason = "it is not clearly faster; give an example of full size, or measure=False"
            if self._kept and [check.module for _, check in timed] == [self._model]:
                self.report.gain = timed[0][0].gain
            elif self._kept:
                self.report.gain = timing.gain(self._model, self.apply, self._example.time_step)
        self._example.reset()

    def apply(self) -> None:
        """Replace the layers that are left."""
        self._replace(self._model, [check for _, check in self._kept])

    @property
    def _kept(self) -> list[tuple[Layer, LayerCheck]]:
        return [(layer, check) for layer, check in self._candidates if layer.replaced]

    def _difference_with_all_replaced(self, comparison: Comparison, expected: list[Any]) -> str | None:
        self.apply()
        try:
            return comparison.difference(outputs_of(self._example.run()), expected)
        except AutosparseError as error:
            return f"call failed: {error}"
        finally:
            self._example.reset()

    def _replace(self, root: Any, checks: Iterable[LayerCheck]) -> None:
        """Convert these layers, and give `frozen` to every pruned layer, also those of an earlier call."""
        for check in checks:
            check.replacement.convert(check.module)
        for module in root.modules():
            if isinstance(module, PrunedLayer):
                module.frozen = self._frozen
            if _would_bypass(module):
                module.register_forward_pre_hook(_do_nothing)  # any hook turns the fast path off


def undo(module: Any) -> None:
    """Undo what `Selection.apply` did to one module."""
    if replacement := replacement_in(module):
        replacement.revert(module)
    for key in [key for key, hook in module._forward_pre_hooks.items() if hook is _do_nothing]:
        del module._forward_pre_hooks[key]


def _would_bypass(module: Any) -> bool:
    """Return whether this is an encoder layer whose fast path would skip its pruned layers' calls."""
    return (
        isinstance(module, torch.nn.TransformerEncoderLayer)
        and _do_nothing not in module._forward_pre_hooks.values()
        and any(isinstance(child, PrunedLayer) for child in module.children())
    )


def _do_nothing(module: Any, args: Any) -> None:
    pass
