"""The Optuna study of one workload. It lives in memory, and starts from what the log holds."""

import threading
from collections.abc import Callable
from itertools import islice

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.trial import TrialState, create_trial

from autosparse.backends.codegen import GENERATOR_VERSION
from autosparse.backends.defaults import sensible_configs, usual_config, variations, with_defaults
from autosparse.backends.space import Space
from autosparse.knobs import Config
from autosparse.measure.limits import check_search
from autosparse.model import files
from autosparse.model.cost import CostModel
from autosparse.model.prediction import Predictor
from autosparse.model.ranking import SLOWEST
from autosparse.ops import registry
from autosparse.records import histories, queries
from autosparse.records.cases import Ratios
from autosparse.records.location import Database
from autosparse.schedule.pin import Pin
from autosparse.schedule.workload import Workload
from autosparse.search.sampler import ModelSampler, SpaceExhausted, measured

_PLAIN_SAMPLERS: dict[str, Callable[..., BaseSampler]] = {"tpe": TPESampler, "random": RandomSampler}
_DRAWS = 200  # the attempts that a plain sampler gets to find a new config
# After _PATIENCE trials without a gain of _GAIN, the search goes on only while it expects at least that gain.
# The threshold rises with every further trial.
_PATIENCE, _GAIN = 24, 0.02

_verbosity_lock = threading.Lock()


def standing_winners(db: Database, workload: Workload, pin: Pin) -> list[Config]:
    """Return the log's current winners. They join the run-off, so a narrower search cannot displace them."""
    records = (queries.best_record(db, workload, each) for each in (Pin(), pin))
    return list(dict.fromkeys(with_defaults(record.config, workload) for record in records if record))


def model_sampler(workload: Workload, space: Space, predictor: Predictor, seed: int) -> ModelSampler:
    """Return the model's sampler. The less the model knows of the workload, the more configs start it off."""
    sensible = sensible_configs(workload, space.pin)
    if not predictor.model.knows(predictor.case):
        initial = [*sensible, *variations(sensible[0], workload)]
    elif predictor.is_familiar:
        initial = [predictor.top_ranked()]
    else:
        initial = [predictor.top_ranked(), *sensible]
    if space.pin.name:  # with no tuning the user would get this or the first, and not the default
        initial.insert(1, usual_config(workload, space.pin))
    initial += space.suggested_configs()
    return ModelSampler(space, predictor, [c for c in initial if c.format in space.values["format"]], seed)


class Study:
    """An Optuna study that is asked for configs and told their times."""

    def __init__(self, space: Space, sampler: BaseSampler) -> None:
        with _verbosity_lock:
            verbosity = optuna.logging.get_verbosity()
            optuna.logging.set_verbosity(optuna.logging.WARNING)  # it would announce the study
            try:
                self._study = optuna.create_study(sampler=sampler, direction="minimize")
            finally:
                optuna.logging.set_verbosity(verbosity)
        self._space = space
        self.predicted: Config | None = None  # what the model would serve unmeasured, if it guides the search
        self._pending: dict[Config, optuna.Trial] = {}
        self._best, self._since_gain = SLOWEST, 0

    @classmethod
    def resumed(
        cls,
        workload: Workload,
        pin: Pin,
        db: Database,
        *,
        space: registry.Space = None,
        seed: int = 0,
        sampler: str = "model",
        model: CostModel | None = None,
    ) -> "Study":
        """Return a study that already knows the workload's logged trials."""
        check_search(sampler, seed)
        choices = Space(workload, pin, space)
        if sampler == "model":
            related = histories.related(db, workload)
            predictor = Predictor(model or files.current(), workload, choices, related)
            study = cls(choices, model_sampler(workload, choices, predictor, int(seed)))
            study.predicted = predictor.best().config
        else:
            study = cls(choices, _PLAIN_SAMPLERS[sampler](seed=int(seed)))
        for config, ratio in histories.own_trials(db, workload, GENERATOR_VERSION).items():
            study.tell(with_defaults(config, workload), ratio)
        return study

    @property
    def ratios(self) -> Ratios:
        return measured(self._study)

    @property
    def expects_gain(self) -> bool:
        """Whether more trials are likely to gain anything.

        Only the model's sampler can tell that they are not.
        """
        sampler = self._study.sampler
        if not isinstance(sampler, ModelSampler) or self._since_gain < _PATIENCE:
            return True
        return sampler.expected_gain > _GAIN * (self._since_gain / _PATIENCE) ** 2

    def admits(self, config: Config) -> bool:
        return self._space.pin.admits(config)

    def ask(self) -> Config | None:
        """Return the next config to measure, or None if there is none left."""
        ratios = self.ratios
        for _ in range(_DRAWS):
            try:
                trial = self._study.ask()
            except SpaceExhausted:
                break
            config = self._space.configure(trial.suggest_categorical)
            if config not in ratios and config not in self._pending and self._space.is_promising(config):
                trial.set_user_attr("config", config)
                self._pending[config] = trial
                return config
            self._study.tell(trial, ratios.get(config) or SLOWEST)
        return None

    def ask_for(self, count: int) -> list[Config]:
        """Return up to `count` configs that can be measured without waiting for each other's results."""
        return list(islice(iter(self.ask, None), count))

    def tell(self, config: Config, ratio: float | None) -> None:
        """Record a config's time over the default's, or None for a failure.

        It need not have been asked for.
        """
        state = TrialState.FAIL if ratio is None else TrialState.COMPLETE
        if ratio and ratio < self._best * (1 - _GAIN):
            self._best, self._since_gain = ratio, 0
        if config in self._pending:
            self._since_gain += 1
            self._study.tell(self._pending.pop(config), ratio, state)
            return
        point = {name: value for name, value in self._space.point_near(config).items() if name in config}
        choices: dict[str, BaseDistribution] = {
            n: CategoricalDistribution(self._space.values[n]) for n in point
        }
        self._study.add_trial(
            create_trial(
                state=state, value=ratio, params=point, distributions=choices, user_attrs={"config": config}
            )
        )
