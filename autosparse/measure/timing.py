"""Timing calls in turns, so that whatever else the machine is doing slows them all alike."""

from collections.abc import Callable, Sequence
from time import perf_counter

import numpy as np

_SAMPLE_SECONDS = 0.002
_ENOUGH_ROUNDS = 5


def sample(call: Callable[[], object], before: Callable[[], object] = lambda: None) -> float:
    """Return the seconds per call, averaged over a few milliseconds. `before` precedes each, untimed."""

    def timed() -> float:
        before()
        start = perf_counter()
        call()
        return perf_counter() - start

    first = timed()  # loads the caches and wakes the threads; a long call hardly notices either
    if first > 4 * _SAMPLE_SECONDS:
        return first
    times: list[float] = []
    start = perf_counter()
    while perf_counter() - start < _SAMPLE_SECONDS or not times:
        times.append(timed())
    return sum(times) / len(times)


def time_in_turns(
    calls: Sequence[Callable[[], object]],
    seconds: float,
    *,
    patience: float = 0,
    give_up: Callable[[list[float]], bool] | None = None,
    sample: Callable[[Callable[[], object]], float] = sample,
) -> list[float]:
    """Return the time of each call, from as many rounds as fit in `seconds`, and at least one.

    It may take `patience` seconds to get enough rounds for a median. Timing stops early once
    `give_up` returns True for the times so far.
    """
    start = perf_counter()
    rounds: list[list[float]] = []
    while not rounds or (perf_counter() - start) * (1 + 1 / len(rounds)) < (
        seconds if len(rounds) >= _ENOUGH_ROUNDS else max(seconds, patience)
    ):
        rounds.append([sample(call) for call in calls])
        # The latest round must agree: in the first two, a thread may still be waking.
        if give_up and len(rounds) >= 3 and give_up(rounds[-1]) and give_up(typical_times(rounds)):
            break
    return typical_times(rounds)


def typical_times(rounds: list[list[float]] | np.ndarray) -> list[float]:
    """Return each call's median time, after scaling every round to the machine's usual speed."""
    times = np.array(rounds)
    round_scale = np.exp(np.log(times).mean(axis=1, keepdims=True))
    return (np.median(times / round_scale, axis=0) * np.median(round_scale)).tolist()
