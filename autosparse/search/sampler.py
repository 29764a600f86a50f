"""The Optuna sampler, which scores many configs and proposes only the most promising one."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from optuna import Study
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from autosparse.backends.space import Point, Space
from autosparse.knobs import Config
from autosparse.measure.trials import leaders
from autosparse.model.prediction import Predictor
from autosparse.model.ranking import SLOWEST
from autosparse.records.cases import Ratios
from autosparse.search.gaussian_process import GaussianProcess, coordinates_of

_POOL = 400  # the number of candidates that are kept between trials
_OBSERVED = 64  # the Gaussian process sees this many of the best trials, and as many of the latest
_PARENTS, _CROSSOVERS, _RANDOM_CONFIGS = 3, 12, 4
_FAMILIAR_ERROR, _UNFAMILIAR_ERROR = 0.08, 0.16  # the model's error near its top-ranked config, in log time
_EXPLORATION_MARGIN = 0.07  # every other trial explores, by counting only the part of a gain beyond this
_JITTER = 0.1  # the relative noise that is added to expected gains


class SpaceExhausted(Exception):
    """Every promising config has been measured."""


def measured(study: Study) -> Ratios:
    """Return the result of each config that the study has measured."""
    finished = study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.FAIL))
    return {trial.user_attrs["config"]: trial.value for trial in finished if "config" in trial.user_attrs}


class ModelSampler(BaseSampler):
    """A sampler that proposes the `initial` configs, and then whichever has the greatest expected gain."""

    def __init__(self, space: Space, predictor: Predictor, initial: Sequence[Config], seed: int) -> None:
        self._space, self._predictor, self._rng = space, predictor, random.Random(seed)
        self._error = _FAMILIAR_ERROR if predictor.is_familiar else _UNFAMILIAR_ERROR
        self._initial = list(map(space.nearest, initial))
        self._asked: list[Config] = []
        self._pool: dict[Config, list[float]] = {}  # the candidates, with their coordinates
        self._add(predictor.starts)
        self._point: Point = {}
        self.expected_gain = math.inf  # of the best candidate, at the latest choice

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        ratios = measured(study)
        tried = {*ratios, *self._asked}
        untried = (c for c in self._initial if c not in tried and self._space.is_promising(c))
        self._asked.append(next(untried, None) or self._most_promising(ratios, tried))
        self._point = self._space.point_near(self._asked[-1])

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

    def _most_promising(self, ratios: Ratios, tried: set[Config]) -> Config:
        best = leaders(ratios)
        self._grow_pool(best, tried)
        if not (candidates := [config for config in self._pool if config not in tried]):
            raise SpaceExhausted
        waiting = [config for config in self._asked if config not in ratios]
        known = list(dict.fromkeys([*best[:_OBSERVED], *list(ratios)[-_OBSERVED:], *waiting]))
        costs = [math.nan if c in waiting else math.log(min(ratios[c] or SLOWEST, SLOWEST)) for c in known]
        points = np.array([*map(coordinates_of, known), *(self._pool[config] for config in candidates)])
        prior = np.array(self._predictor.scores(known + candidates))
        posterior = GaussianProcess.of(points, prior, costs, self._error)
        self.expected_gain = posterior.expected_gain()[len(known) :].max()
        margin = _EXPLORATION_MARGIN if len(self._asked) % 2 else 0.0
        gains = posterior.expected_gain(beyond=margin)[len(known) :]
        gains *= [self._rng.lognormvariate(0, _JITTER) for _ in candidates]
        ranked = [candidates[n] for n in np.argsort(-gains, kind="stable")]
        self._pool = {config: self._pool[config] for config in ranked[:_POOL]}
        return ranked[0]

    def _grow_pool(self, best: list[Config], tried: set[Config]) -> None:
        """Add the leaders' neighbours, crossovers of leaders and candidates, and a few random configs."""
        space, rng = self._space, self._rng
        parents = [*best[:_PARENTS], *self._asked[-1:]]
        self._add(itertools.chain.from_iterable(map(space.neighbours, parents)))
        mates = [*best[: 2 * _PARENTS], *itertools.islice(self._pool, 4 * _PARENTS)]
        for _ in range(_CROSSOVERS if best else 0):
            point, mate = space.point_near(rng.choice(parents)), rng.choice(mates)
            child = {name: rng.choice((value, mate.get(name, value))) for name, value in point.items()}
            self._add([space.nearest(child)])
        draws = (space.config_at(space.random_point(rng)) for _ in range(500))
        untried = (config for config in draws if config not in tried and space.is_promising(config))
        self._add(itertools.islice(untried, _RANDOM_CONFIGS))

    def _add(self, configs: Iterable[Config]) -> None:
        for config in configs:
            if config not in self._pool and self._space.is_promising(config):
                self._pool[config] = coordinates_of(config)
