"""Timing a layer or a model with and without its replacements."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from autosparse.torch.nested_objects import copy_of, tensors_in
from autosparse.torch.snapshot import Snapshot

_SECONDS, _LEAST_ROUNDS, _MOST_ROUNDS = 0.3, 3, 10  # for one comparison
_CLEAR_GAIN = 1.5  # at which one round is enough, if it takes all of that time

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def record_calls(modules: Sequence[Any], run: Callable[[], Any]) -> dict[Any, list[Arguments]]:
    """Run the model, and return a copy of the arguments of each of these modules' calls."""
    calls: dict[Any, list[Arguments]] = {module: [] for module in modules}

    def record(module: Any, args: Any, kwargs: Any) -> None:
        calls[module].append(copy_of((args, kwargs)))

    handles = [module.register_forward_pre_hook(record, prepend=True, with_kwargs=True) for module in modules]
    run()
    for handle in handles:
        handle.remove()
    return calls


def time_calls(module: Any, calls: Sequence[Arguments]) -> float:
    """Return the seconds that these calls take in eval mode."""
    module.eval()
    return sum(
        time_step(module, partial(module, *args, **kwargs), tensors_in((args, kwargs)))
        for args, kwargs in map(copy_of, calls)
    )


def time_step(module: Any, call: Callable[[], Any], inputs: Sequence[Any] = ()) -> float:
    """Return the seconds that a call takes, with its backward pass if it has one. No `grad` changes."""
    leaves = [t for t in (*inputs, *module.parameters()) if t.requires_grad and not is_lazy(t)]
    start = _now()
    outputs = [output for output in tensors_in(call()) if output.requires_grad]
    if outputs and leaves:
        torch.autograd.grad(outputs, leaves, list(map(torch.ones_like, outputs)), allow_unused=True)
    return _now() - start


def gain(
    module: Any, change: Callable[[], None], step: Callable[[], float], undo: Callable[[], None] | None = None
) -> float:
    """Return how many times faster `step` is after a change, by the best of alternating rounds.

    Each round starts from the module's present state, and times a second step, which has what a first caches.
    `undo` is for a change that is not to the module.
    """
    snapshot, before, after = Snapshot(module), list[float](), list[float]()
    start = time.perf_counter()
    while len(before) < _MOST_ROUNDS:
        for prepare, seconds in ((undo, before), (change, after)):
            if prepare:
                prepare()
            seconds.append(min(step(), step()))
            snapshot.restore()
        is_settled = len(before) >= _LEAST_ROUNDS or min(before) > _CLEAR_GAIN * min(after)
        if is_settled and time.perf_counter() - start > _SECONDS:
            break
    return min(before) / min(after) if min(after) else 1.0


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
