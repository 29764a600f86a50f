"""The Optuna sampler, which proposes many configs and has only the most promising one measured."""

from __future__ import annotations

import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from optuna import Study
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from autosparse.knobs import Config
from autosparse.search.model import CostModel
from autosparse.search.space import Point, Space

_CANDIDATES = 96
_PARENTS = 4
_CURIOSITY = 0.08  # what a knob value that was never tried is worth, in the model's logarithms
_JITTER = 0.02


class SpaceExhausted(Exception):
    """Every promising config has been measured."""


def measured(study: Study) -> dict[Config, float | None]:
    """Each finished trial's config, and its time over the default's, or None if it failed."""
    finished = study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.FAIL))
    return {trial.user_attrs["config"]: trial.value for trial in finished}


def leaders(ratios: dict[Config, float | None]) -> list[Config]:
    """The configs that work, from the fastest."""
    passed = {config: ratio for config, ratio in ratios.items() if ratio}
    return sorted(passed, key=passed.__getitem__)


class ModelSampler(BaseSampler):
    """Tries `starts`, then the `variations` of the best of them, then what the model ranks first."""

    def __init__(
        self,
        space: Space,
        model: CostModel,
        starts: Sequence[Config],
        variations: Callable[[Config], Iterable[Config]],
        seed: int,
    ) -> None:
        self._space, self._model, self._variations = space, model, variations
        self._rng = random.Random(seed)
        self._ratios: dict[Config, float | None] = {}
        self._starts, self._asked = starts, set[Config]()
        self._openings = self._opening_moves(starts)
        self._point: Point = {}

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        self._ratios = measured(study)
        opening = next(self._untried(self._openings), None)
        self._point = opening[1] if opening else self._most_promising()
        self._asked.add(self._space.config_at(self._point))

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, Any]:
        return {}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, Any]
    ) -> dict[str, Any]:
        return {}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: Any
    ) -> Any:
        return self._point[param_name]

    def _opening_moves(self, starts: Sequence[Config]) -> Iterator[Point]:
        yield from map(self._space.point_near, starts)
        best = [
            config
            for config in leaders(self._ratios) or starts
            if config.format in self._space.values["format"]
        ]
        plain = [config for config in best if config.format == "csr"]
        for config in plain[:1] + best[:1]:
            yield from map(self._space.point_near, self._variations(config))

    def _most_promising(self) -> Point:
        parents = [
            self._space.point_near(config) for config in (leaders(self._ratios) or self._starts)[:_PARENTS]
        ]
        offspring = (self._offspring(parents) for _ in range(_CANDIDATES if parents else 0))
        strangers = (self._space.random_point(self._rng) for _ in range(2000))
        candidates = dict(self._untried(offspring)) | dict(itertools.islice(self._untried(strangers), 4))
        if not candidates:
            raise SpaceExhausted
        configs = list(candidates)
        self._model.learn(self._ratios)
        tried = Counter(item for config in self._asked | self._ratios.keys() for item in config.items())
        novelty = np.array([max(1 / (1 + tried[item]) for item in config.items()) for config in configs])
        jitter = np.array([self._rng.gauss(0, _JITTER) for _ in configs])
        return candidates[configs[np.argmin(self._model.predict(configs) - _CURIOSITY * novelty + jitter)]]

    def _offspring(self, parents: list[Point]) -> Point:
        """A parent with a knob or two changed: to a value nearby, or to another parent's."""
        rng = self._rng
        [child] = map(dict, rng.choices(parents, [1 / (1 + place) for place in range(len(parents))]))
        for name in rng.choices(list(child), k=rng.choice((1, 1, 2))):
            values = self._space.values[name]
            at = values.index(child[name])
            nearby = (
                values if isinstance(child[name], str) or not child[name] else values[max(0, at - 1) : at + 2]
            )
            donated = [parent[name] for parent in parents]
            child[name] = rng.choice([value for value in nearby + donated if value != child[name]] or values)
        return child

    def _untried(self, points: Iterable[Point]) -> Iterator[tuple[Config, Point]]:
        for point in points:
            config = self._space.config_at(point)
            if config not in self._ratios and config not in self._asked and self._space.is_promising(config):
                yield config, point
