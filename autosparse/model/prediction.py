"""The model's choice among a workload's configs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cachetools import FIFOCache

from autosparse.backends import backend_for
from autosparse.backends.defaults import sensible_configs, usual_config, variations, with_defaults
from autosparse.backends.space import Space
from autosparse.concurrency.lazy import cached_property
from autosparse.knobs import Config
from autosparse.model.cost import CostModel
from autosparse.records.cases import Case, History
from autosparse.schedule.workload import Workload

_WINNERS = 16  # the number of similar workloads whose winners are scored on this one
_CLIMB_ROUNDS, _BEAM_WIDTH = 4, 2
_ROUNDS_ON_OWN_LOG = 20
_CACHED_SCORES = 2000
# Most predictions that prove slower than the default had promised little, so a config must promise this much.
_MARGIN = 1.09
# The model errs a little on each knob, so a config's cost is multiplied by this for each knob that differs
# from the default.
_FAMILIAR_CHANGE_PENALTY, _UNFAMILIAR_CHANGE_PENALTY = 1.002, 1.02
_STREAM_PENALTY = 1.04  # the gain from streaming stores depends on who else uses the L3 cache


@dataclass(frozen=True)
class Prediction:
    config: Config
    speedup: float  # over the default


class Predictor:
    """A predictor scores one workload's configs, with a model fine-tuned on `related` logged workloads."""

    def __init__(
        self, model: CostModel, workload: Workload, space: Space, related: Sequence[History] = ()
    ) -> None:
        self.case, self._workload, self._space = Case.of(workload), workload, space
        self.model = model.trained_on(related, _ROUNDS_ON_OWN_LOG)
        self.is_familiar = self.model.is_familiar(self.case)
        self._usual = usual_config(workload, space.pin)
        self._scores = FIFOCache[Config, float](_CACHED_SCORES)

    def scores(self, configs: Sequence[Config]) -> list[float]:
        """Return the logarithm of each config's predicted time over the default's."""
        found = {config: self._scores[config] for config in configs if config in self._scores}
        if new := [config for config in dict.fromkeys(configs) if config not in found]:
            usual, *scores = self.model.scores(self.case, [self._usual, *new])
            for config, score in zip(new, scores, strict=True):
                found[config] = self._scores[config] = score - usual
        return [found[config] for config in configs]

    @cached_property
    def starts(self) -> list[Config]:
        """Where climbs start: each format, its variations, the suggestions and similar matrices' winners."""
        workload, space = self._workload, self._space
        sensible = sensible_configs(workload, space.pin)
        varied = [variation for config in sensible for variation in variations(config, workload)]
        borrowed = [
            winner.replace(threads=self._usual.get("threads", 1))
            for winner in self.model.winners_near(self.case, _WINNERS)
            if winner.format in space.values["format"]
        ]
        return self._promising(
            map(space.nearest, [*sensible, *varied, *space.suggested_configs(), *borrowed])
        )

    def best(self, calls: float = math.inf) -> Prediction:
        """Return the config that is quickest over this many calls, counting the time to pack and build it.

        That is the default, unless another config is clearly quicker.
        """
        costs = dict(self._steady_costs) if calls == math.inf else self._climb(calls)
        costs[self._usual] /= _MARGIN
        config = min(costs, key=costs.__getitem__)
        return Prediction(self._reset_unseen_knobs(config), math.exp(-self.scores([config])[0]))

    def top_ranked(self) -> Config:
        """Return the config with the lowest predicted cost, however small its lead.

        A search measures it first.
        """
        return self._reset_unseen_knobs(min(self._steady_costs, key=self._steady_costs.__getitem__))

    @cached_property
    def _steady_costs(self) -> dict[Config, float]:
        """The outcome of a climb in which packing and building count for nothing."""
        return self._climb(math.inf)

    def _reset_unseen_knobs(self, config: Config) -> Config:
        """Return the config with the usual value of each schedule knob that the model cannot judge."""
        knobs = backend_for(self._workload.device).knobs
        unseen = {knob.name for knob in knobs if self.model.has_never_seen(knob.name)}
        if config == self._usual or not unseen & config.keys():
            return config
        return with_defaults(
            {name: value for name, value in config.items() if name not in unseen}, self._workload
        )

    def drivers(self, config: Config, count: int = 3) -> dict[str, float]:
        """Return the features that rank the config ahead of its best rival in another format, if any do."""
        if config.format != self._usual.format:
            rival = self._usual
        else:
            rivals = [other for other in self.starts if other.format != config.format]
            rival = min(rivals or [self._usual], key=lambda other: self.scores([other]))
        ours, theirs = self.scores([config, rival])
        return self.model.drivers(self.case, config, rival, count) if ours < theirs else {}

    def _climb(self, calls: float) -> dict[Config, float]:
        """Hill-climb from the best starting points, and return the cost of every config that was met."""
        # Trees cannot tell that a matrix far smaller than any in their log will not repay a second thread.
        is_threaded = self._usual.get("threads", 1) > 1
        fixed = () if self.is_familiar and is_threaded else ("threads",)
        costs = self._costs([self._usual, *self.starts], calls)
        for _ in range(_CLIMB_ROUNDS):
            for parent in sorted(costs, key=costs.__getitem__)[:_BEAM_WIDTH]:
                near = (config for config in self._space.neighbours(parent, fixed) if config not in costs)
                costs |= self._costs(self._promising(near), calls)
        return costs

    def _costs(self, configs: list[Config], calls: float) -> dict[Config, float]:
        """Return each config's cost for one call, in units of the default's time.

        Formats that the model has never seen are left out, unless the user has pinned one.
        """
        configs = [
            c
            for c in configs
            if c.format == self._usual.format or not self.model.has_never_seen(f"format {c.format}")
        ]
        costs = {
            c: math.exp(s) * self._change_penalty(c)
            for c, s in zip(configs, self.scores(configs), strict=True)
        }
        if calls == math.inf:
            return costs
        setup_in_calls = backend_for(self._workload.device).setup_in_calls
        return {c: cost + setup_in_calls(c, self._workload) / calls for c, cost in costs.items()}

    def _change_penalty(self, config: Config) -> float:
        changes = sum(value != self._usual.get(name) for name, value in config.items())
        per_change = _FAMILIAR_CHANGE_PENALTY if self.is_familiar else _UNFAMILIAR_CHANGE_PENALTY
        penalty = per_change**changes
        return penalty * _STREAM_PENALTY if config.get("stream") else penalty

    def _promising(self, configs: Iterable[Config]) -> list[Config]:
        return [config for config in dict.fromkeys(configs) if self._space.is_promising(config)]
