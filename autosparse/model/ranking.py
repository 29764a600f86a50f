"""Boosting trees to rank the configs of each workload."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from autosparse.knobs import Config
from autosparse.model.boosting import xgboost
from autosparse.model.inputs import inputs_of, table
from autosparse.model.openmp import on_a_new_thread
from autosparse.records.cases import Case, History

SLOWEST = 3.0  # times are capped at this multiple of the best, and a failure counts as this slow
_RUNOFF_WEIGHT = 2.0  # a run-off's times are more reliable than a trial's


@dataclass(frozen=True)
class Examples:
    """A training set, with a row for each timing. The rows of one group were timed against each other."""

    names: list[str]
    inputs: np.ndarray
    cost: np.ndarray  # the logarithm of the time over the best of its group
    group: np.ndarray
    weight: np.ndarray

    @classmethod
    def of(cls, histories: Sequence[History], names: Sequence[str] = ()) -> Examples:
        """Build the training set with the named inputs, or by default with all that occur."""
        groups: list[tuple[Case, Mapping[Config, float | None], float]] = [
            (h.case, h.ratios, 1) for h in histories
        ]
        groups += [(h.case, h.runoffs[-1], _RUNOFF_WEIGHT) for h in histories if h.runoffs]
        groups = [
            (case, times, weight) for case, times, weight in groups if len(times) > 1 and any(times.values())
        ]
        names = names or sorted({n for case, times, _ in groups for c in times for n in inputs_of(case, c)})
        inputs = [np.empty((0, len(names)), np.float32)]
        costs, numbers, weights = [], [], []
        for number, (case, times, weight) in enumerate(groups):
            seconds = np.array([time or np.inf for time in times.values()])
            slowness = np.minimum(seconds / seconds.min(), SLOWEST)
            inputs.append(table(case, list(times), names))
            costs += list(np.log(slowness))
            numbers += [number] * len(times)
            weights += list(weight / slowness**2)  # the order matters most among the fastest
        return cls(list(names), np.concatenate(inputs), *map(np.array, (costs, numbers, weights)))

    def gradient(self, scores: np.ndarray, _: object) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient and Hessian of a pairwise loss.

        The loss is the squared error of the difference between any two scores in a group.
        Like any ranking loss it ignores a group's level. Unlike most, it keeps the size of a gain,
        which dispatch weighs against the cost of packing.
        """
        errors = scores - self.cost
        levels = np.bincount(self.group, self.weight * errors) / np.bincount(self.group, self.weight)
        return self.weight * (errors - levels[self.group]), self.weight


def boost(examples: Examples, rounds: int, start: xgboost.Booster | None, **settings: Any) -> xgboost.Booster:
    """Return the trees of `start` with `rounds` more."""
    matrix = xgboost.DMatrix(examples.inputs, examples.cost, feature_names=examples.names, nthread=1)
    quiet = {"nthread": 1, "base_score": 0.0, "verbosity": 0}  # more threads would spin on into a timing
    return on_a_new_thread(
        lambda: xgboost.train(quiet | settings, matrix, rounds, obj=examples.gradient, xgb_model=start)
    )
