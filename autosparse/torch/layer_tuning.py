"""Choosing the kernels of pruned layers by timing them inside the model.

A layer that is timed alone finds its weight in the cache. In a model it seldom does, and other kernels win.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from autosparse.backends.cpu.layers import knobs
from autosparse.knobs import Value
from autosparse.measure.runoff import ranking, undisturbed_rounds
from autosparse.measure.timing import typical_times
from autosparse.torch.layer_kernels import Kernel, Product, SparseKernel, timing_products

_SECONDS, _LEAST_ROUNDS, _MOST_ROUNDS = 0.5, 2, 15  # for one race
_LAYER_GAIN = 1.03  # a smaller one may be noise
_FINAL_SHARE = 0.25  # of the budget, for timing the whole model with and without the outcome

Seconds = dict[Product, float]


@torch.no_grad()
def race(run: Callable[[], Any], *entrants: Mapping[Product, Kernel]) -> list[Seconds]:
    """Run the model with each set of kernels in turn, and return each product's least seconds in each.

    The first set stays in place.
    """
    results: list[Seconds] = [defaultdict(lambda: math.inf) for _ in entrants]
    rounds, first_start = 0, time.perf_counter()
    try:
        while rounds <= _LEAST_ROUNDS or (
            rounds < _MOST_ROUNDS and time.perf_counter() < first_start + _SECONDS
        ):
            for kernels, least in zip(entrants, results, strict=True):
                _use(kernels)
                with timing_products() as seconds:
                    run()
                for product, taken in seconds.items():
                    least[product] = min(least[product], taken)
            if not rounds:  # in which kernels were compiled
                first_start = time.perf_counter()
            rounds += 1
    finally:
        _use(entrants[0])
    return results


def sparse_products(run: Callable[[], Any]) -> Seconds:
    """Return the seconds of each product that the model runs on a sparse layer kernel."""
    with timing_products() as seconds:
        run()
    return {product: taken for product, taken in seconds.items() if isinstance(product.kernel, SparseKernel)}


def tune_layers(run: Callable[[], Any], products: Mapping[Product, float], budget: float) -> None:
    """Try each knob's values in turn, on all layers at once. Keep the outcome only if the model gains."""
    deadline = time.monotonic() + (1 - _FINAL_SHARE) * budget
    before: dict[Product, Any] = {product: product.kernel for product in products}
    best, longest = dict(before), 0.0
    precisions = sorted({kernel.packed.precision for kernel in before.values()})
    trials = [
        (precision, name, value)
        for precision in precisions
        for name, values in knobs.search_space(precision).items()
        for value in values
    ]
    for trial in trials:
        start = time.monotonic()
        if start + longest > deadline:
            break
        best |= _improvements(run, best, *trial)
        longest = max(longest, time.monotonic() - start)
    is_faster = best != before and _wins_runoff(run, best, before, _FINAL_SHARE * budget)
    _use(best if is_faster else before)
    if is_faster:
        for key, config in {kernel.packed.key: kernel.packed.config for kernel in best.values()}.items():
            knobs.remember(key, config)


@torch.no_grad()
def _wins_runoff(
    run: Callable[[], Any], tuned: Mapping[Product, Kernel], untuned: Mapping[Product, Kernel], seconds: float
) -> bool:
    """Return whether the whole model is faster with the tuned kernels, by more than its times spread."""

    def time_model(kernels: Mapping[Product, Kernel]) -> float:
        _use(kernels)
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    rounds = undisturbed_rounds(lambda: [time_model(untuned), time_model(tuned)], seconds, 1.5 * seconds)
    return ranking(rounds, typical_times(rounds), incumbents=[0])[0] == 1


def _improvements(
    run: Callable[[], Any], best: Mapping[Product, SparseKernel], precision: str, name: str, value: Value
) -> dict[Product, SparseKernel]:
    """Return the kernels with this value that are faster. Layers of one kind are judged together."""
    trial = {
        product: kernel.with_config(kernel.packed.config.replace(**{name: value}))
        for product, kernel in best.items()
        if kernel.packed.precision == precision and kernel.packed.config[name] != value
    }
    if not trial:
        return {}
    old, new = race(run, best, trial)
    saved: dict[str, float] = defaultdict(float)
    for product, kernel in trial.items():
        saved[kernel.packed.key] += old[product] - _LAYER_GAIN * new[product]
    return {product: kernel for product, kernel in trial.items() if saved[kernel.packed.key] > 0}


def _use(kernels: Mapping[Product, Kernel]) -> None:
    for product, kernel in kernels.items():
        product.kernel = kernel
