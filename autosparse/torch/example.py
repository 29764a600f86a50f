"""A model with the example that it is checked and timed on."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from autosparse.dispatch import usage
from autosparse.errors import InputError
from autosparse.measure.limits import Limits
from autosparse.search.portfolio import tune_together
from autosparse.torch import layer_tuning, timing
from autosparse.torch.layer_kernels import timing_products
from autosparse.torch.nested_objects import copy_of, has_sparse_tensors
from autosparse.torch.snapshot import RandomState, Snapshot
from autosparse.torch.sparse_buffers import ProductCallers

_LEAST_BUDGET = 1.0  # seconds


class Example:
    """A call of a model that can be made again and again from the same state.

    As a context manager it initialises lazy modules, and leaves the model as it was if anything is raised.
    """

    def __init__(self, model: Any, inputs: Any, method: str = "forward") -> None:
        if not isinstance(method, str) or not callable(getattr(model, method, None)):
            raise InputError(f"method must name a method of the model, got {method!r}")
        self.model, self._inputs, self._method = model, inputs, method
        self._is_training = model.training
        self._original = self._start = Snapshot(model)

    def __enter__(self) -> Example:
        try:
            self._initialise_lazy_modules()
        except BaseException:
            self._original.restore()
            raise
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is not None:
            self._original.restore()

    def run(self) -> Any:
        """Call the model eagerly in eval mode, on a copy of the inputs."""
        self.model.eval()
        inputs = copy_of(self._inputs)
        call = self.model if self._method == "forward" else getattr(self.model, self._method)
        # Compiled code would skip the checks' hooks. Setting the stance imports the compiler, which is slow.
        may_be_compiled = "torch._dynamo" in sys.modules
        with torch.compiler.set_stance("force_eager") if may_be_compiled else nullcontext():
            if isinstance(inputs, Mapping):
                return call(**inputs)
            return call(*inputs) if type(inputs) in (tuple, list) else call(inputs)

    def reset(self) -> None:
        """Undo all that has happened to the model and the random state, replaced layers included."""
        self._start.restore()

    def time_step(self) -> float:
        """Return the seconds of one call, with its backward pass if gradients are enabled."""
        return timing.time_step(self.model, self.run)

    def tune(self, budget: float, measure: bool) -> None:
        """Tune the kernels that a call uses. Layer kernels and the others share the seconds by their cost."""
        limits = Limits(time.monotonic(), budget, None)
        with timing_products() as seconds:
            uses = self._kernels_used()
        if seconds:
            products = layer_tuning.sparse_products(torch.no_grad()(self.run))
            own, others = sum(products.values()), sum(use.cost for use in uses)
            layer_tuning.tune_layers(self.run, products, limits.seconds_left * own / (own + others or 1))
        tune_together(uses, max(limits.seconds_left, _LEAST_BUDGET))
        if measure and uses:
            self._keep_faster_kernels(uses, self._kernels_used())

    def _keep_faster_kernels(
        self, untuned: list[usage.WorkloadCost], tuned: list[usage.WorkloadCost]
    ) -> None:
        """A kernel that wins alone may lose among the model's other steps, so time the whole call."""
        with torch.set_grad_enabled(self._is_training):
            gain = timing.gain(
                self.model, partial(_reinstate, tuned), self.time_step, partial(_reinstate, untuned)
            )
        _reinstate(tuned if gain > 1 else untuned)

    def _kernels_used(self) -> list[usage.WorkloadCost]:
        """Record the kernels of one call and, in training, of its backward pass."""
        with usage.recording() as uses, torch.set_grad_enabled(self._is_training):
            self.time_step()
        return uses

    @torch.no_grad()
    def product_callers(self) -> set[Any]:
        """Return the modules that multiply by a sparse tensor, if the inputs hold one."""
        if not has_sparse_tensors(self._inputs):
            return set()
        with ProductCallers(self.model) as callers:
            self.run()
        self.reset()
        return callers.found

    @torch.no_grad()
    def _initialise_lazy_modules(self) -> None:
        """Let lazy modules draw their weights from the caller's random stream."""
        modes = {module: module.training for module in self.model.modules() if _has_lazy_tensors(module)}
        if not modes:
            return
        self.run()
        for module, training in modes.items():
            module.training = training
        initialised = [module for module in modes if not _has_lazy_tensors(module)]
        random_state = RandomState()
        self._original.restore(keep=initialised)
        if initialised:
            random_state.restore()
            self._start = Snapshot(self.model)


def _reinstate(uses: list[usage.WorkloadCost]) -> None:
    for use in uses:
        use.reinstate()


def _has_lazy_tensors(module: Any) -> bool:
    return any(map(is_lazy, (*module._parameters.values(), *module._buffers.values())))
