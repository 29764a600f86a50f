"""The run-off, which times the best configs in turns and picks the winner so that noise cannot."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from time import perf_counter

import numpy as np

_MOST_WAITING = 0.05  # the share of a round that this process may wait for a core
_FEW_ROUNDS = 5  # below which their spread says little
_LEAST_SPREAD, _UNKNOWN_SPREAD = 0.01, 0.05  # in log time


def undisturbed_rounds(
    time_round: Callable[[], list[float]], seconds: float, most_seconds: float
) -> np.ndarray:
    """Return rounds of timings that last about `seconds`, with a row for each round.

    A round in which another process took a core is made again, until `most_seconds` have passed.
    If too few escaped that, all are returned.
    """
    rounds: list[list[float]] = []
    undisturbed: list[list[float]] = []
    started, undisturbed_seconds = perf_counter(), 0.0
    while True:
        waited_before, round_started = seconds_waiting_for_a_core(), perf_counter()
        rounds.append(time_round())
        duration, elapsed = perf_counter() - round_started, perf_counter() - started
        if seconds_waiting_for_a_core() - waited_before <= _MOST_WAITING * duration:
            undisturbed.append(rounds[-1])
            undisturbed_seconds += duration
        next_round = elapsed / len(rounds)
        if undisturbed_seconds + next_round >= seconds or elapsed + next_round >= most_seconds:
            return np.array(undisturbed if len(undisturbed) >= min(_FEW_ROUNDS, len(rounds) / 2) else rounds)


def seconds_waiting_for_a_core() -> float:
    """Return how long this process's threads have been ready to run, while something else ran."""
    nanoseconds = 0
    for file in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has ended
            nanoseconds += int(file.read_text().split()[1])
    return nanoseconds / 1e9


def ranking(rounds: np.ndarray, times: Sequence[float], incumbents: Collection[int]) -> list[int]:
    """Return the columns of `rounds` from the winner down, given each one's typical time.

    A challenger goes ahead of the fastest incumbent only if its lead is greater than the lead's spread.
    """
    left, ranked = sorted(range(len(times)), key=times.__getitem__), []
    while defenders := [column for column in left if column in incumbents]:
        clear_winners = (column for column in left if _is_clearly_faster(rounds, column, defenders[0]))
        ranked.append(next(clear_winners, defenders[0]))
        left.remove(ranked[-1])
    return ranked + left


def _is_clearly_faster(rounds: np.ndarray, challenger: int, defender: int) -> bool:
    low, lead, high = np.quantile(np.log(rounds[:, defender] / rounds[:, challenger]), [0.25, 0.5, 0.75])
    return lead > max((high - low) / 2, _LEAST_SPREAD if len(rounds) >= _FEW_ROUNDS else _UNKNOWN_SPREAD)
