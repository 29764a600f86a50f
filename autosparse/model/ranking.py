"""Boosting trees to rank the configs of each workload."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xgboost

from autosparse.knobs import Config
from autosparse.model.inputs import inputs_of, table
from autosparse.model.openmp import on_a_new_thread
from autosparse.records.cases import Case, History

SLOWEST = 3.0  # times the best. Failures count as this, and how much worse a config is tells nothing
_RUNOFF_WEIGHT = 2.0  # its times are surer than a trial's


@dataclass(frozen=True)
class Examples:
    """A line for each timing. Those in one group were timed against each other."""

    names: list[str]
    inputs: np.ndarray
    cost: np.ndarray  # the logarithm of the time over the best of its group
    group: np.ndarray
    weight: np.ndarray

    @classmethod
    def of(cls, histories: Sequence[History], names: Sequence[str] = ()) -> Examples:
        """With these inputs, or else with all that occur."""
        groups: list[tuple[Case, Mapping[Config, float | None], float]] = [
            (h.case, h.ratios, 1) for h in histories
        ]
        groups += [(h.case, h.runoffs[-1], _RUNOFF_WEIGHT) for h in histories if h.runoffs]
        groups = [
            (case, times, weight) for case, times, weight in groups if len(times) > 1 and any(times.values())
        ]
        names = names or sorted({n for case, times, _ in groups for c in times for n in inputs_of(case, c)})
        inputs, costs, numbers, weights = [np.empty((0, len(names)), np.float32)], [], [], []
        for number, (case, times, weight) in enumerate(groups):
            seconds = np.array([time or np.inf for time in times.values()])
            slowness = np.minimum(seconds / seconds.min(), SLOWEST)
            inputs.append(table(case, list(times), names))
            costs += list(np.log(slowness))
            numbers += [number] * len(times)
            weights += list(weight / slowness**2)  # the order matters most among the fastest
        return cls(list(names), np.concatenate(inputs), *map(np.array, (costs, numbers, weights)))

    def gradient(self, scores: np.ndarray, _: object) -> tuple[np.ndarray, np.ndarray]:
        """Of a pairwise loss: in each group, the squared error of the difference between any two.

        Like any ranking loss it ignores a group's level. Unlike most, it keeps the size of a gain,
        which dispatch weighs against the cost of packing.
        """
        errors = scores - self.cost
        levels = np.bincount(self.group, self.weight * errors) / np.bincount(self.group, self.weight)
        return self.weight * (errors - levels[self.group]), self.weight


def boost(examples: Examples, rounds: int, start: xgboost.Booster | None, **settings: Any) -> xgboost.Booster:
    """The trees of `start`, and so many more."""
    lines = xgboost.DMatrix(examples.inputs, examples.cost, feature_names=examples.names, nthread=1)
    quiet = {"nthread": 1, "base_score": 0.0, "verbosity": 0}  # more threads would spin on into a timing
    return on_a_new_thread(
        lambda: xgboost.train(quiet | settings, lines, rounds, obj=examples.gradient, xgb_model=start)
    )
