"""The model's choice among a workload's configs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from cachetools import FIFOCache

from autosparse.backends import backend_for
from autosparse.backends.defaults import sensible_configs, usual_config, variations
from autosparse.backends.space import Space
from autosparse.knobs import Config
from autosparse.model.cost import CostModel
from autosparse.records.cases import Case, History
from autosparse.schedule.workload import Workload

_WINNERS = 16  # of the nearest workloads, which are tried on this one
_CLIMBS, _CLIMBERS = 4, 2
_ROUNDS_ON_OWN_LOG = 20
_REMEMBERED = 2000  # scores
# Most predictions that prove slower than the default had promised little, so a config must promise the
# margin. The model also errs a little on each knob, so each that leaves the default pays the toll.
_MARGIN, _FAMILIAR_TOLL, _UNFAMILIAR_TOLL = 1.09, 1.002, 1.02
_STREAM_TOLL = 1.04  # what streaming stores are worth hangs on who else uses the L3 cache


@dataclass(frozen=True)
class Prediction:
    config: Config
    speedup: float  # over the default


class Predictor:
    """Scores one workload's configs. `related` is what the user's log has of similar workloads."""

    def __init__(
        self, model: CostModel, workload: Workload, space: Space, related: Sequence[History] = ()
    ) -> None:
        self.case, self._workload, self._space = Case.of(workload), workload, space
        self.model = model.taught(related, _ROUNDS_ON_OWN_LOG)
        self.is_familiar = self.model.is_familiar(self.case)
        self._usual = usual_config(workload, space.pin)
        self._scores = FIFOCache[Config, float](_REMEMBERED)

    def scores(self, configs: Sequence[Config]) -> list[float]:
        """The logarithm of each one's time over the default's."""
        found = {config: self._scores[config] for config in configs if config in self._scores}
        if new := [config for config in dict.fromkeys(configs) if config not in found]:
            usual, *scores = self.model.scores(self.case, [self._usual, *new])
            for config, score in zip(new, scores, strict=True):
                found[config] = self._scores[config] = score - usual
        return [found[config] for config in configs]

    @cached_property
    def starts(self) -> list[Config]:
        """Each format with its usual variations, and the winners on similar matrices."""
        workload, space = self._workload, self._space
        sensible = sensible_configs(workload, space.pin)
        varied = [variation for config in sensible for variation in variations(config, workload)]
        borrowed = [
            winner.replace(threads=self._usual.get("threads", 1))
            for winner in self.model.winners_near(self.case, _WINNERS)
            if winner.format in space.values["format"]
        ]
        return self._promising(map(space.nearest, [*sensible, *varied, *borrowed]))

    def best(self, calls: float = math.inf) -> Prediction:
        """The config that makes so many calls quickest, the time to pack and build it included.

        It is the default unless another is clearly quicker.
        """
        costs = self._climb(calls)
        costs[self._usual] /= _MARGIN
        config = min(costs, key=costs.__getitem__)
        return Prediction(config, math.exp(-self.scores([config])[0]))

    def favourite(self) -> Config:
        """The one to measure first, however little it promises."""
        costs = self._climb(math.inf)
        return min(costs, key=costs.__getitem__)

    def drivers(self, config: Config, count: int = 3) -> dict[str, float]:
        """What ranks it ahead of the best start in another format, if anything does."""
        rivals = [other for other in self.starts if other.format != config.format] or [self._usual]
        rival = (
            self._usual
            if config.format != self._usual.format
            else min(rivals, key=lambda c: self.scores([c]))
        )
        ours, theirs = self.scores([config, rival])
        return self.model.drivers(self.case, config, rival, count) if ours < theirs else {}

    def _climb(self, calls: float) -> dict[Config, float]:
        """The costs of the starts, and of all that is met on the way down from the best of them."""
        fixed = () if self.is_familiar else ("threads",)
        costs = self._costs([self._usual, *self.starts], calls)
        for _ in range(_CLIMBS):
            for parent in sorted(costs, key=costs.__getitem__)[:_CLIMBERS]:
                near = (config for config in self._space.neighbours(parent, fixed) if config not in costs)
                costs |= self._costs(self._promising(near), calls)
        return costs

    def _costs(self, configs: list[Config], calls: float) -> dict[Config, float]:
        """Of one call, in calls of the default."""
        costs = {c: math.exp(s) * self._toll(c) for c, s in zip(configs, self.scores(configs), strict=True)}
        if calls == math.inf:
            return costs
        setup_in_calls = backend_for(self._workload.device).setup_in_calls
        return {c: cost + setup_in_calls(c, self._workload) / calls for c, cost in costs.items()}

    def _toll(self, config: Config) -> float:
        changes = sum(value != self._usual.get(name) for name, value in config.items())
        toll = (_FAMILIAR_TOLL if self.is_familiar else _UNFAMILIAR_TOLL) ** changes
        return toll * _STREAM_TOLL if config.get("stream") else toll

    def _promising(self, configs: Iterable[Config]) -> list[Config]:
        return [config for config in dict.fromkeys(configs) if self._space.is_promising(config)]
