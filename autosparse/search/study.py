"""The Optuna study of one workload. It lives in memory, and starts from what the log holds."""

from functools import partial
from itertools import islice
from numbers import Integral

import optuna
from optuna.trial import TrialState, create_trial

from autosparse.codegen import GENERATOR_VERSION
from autosparse.errors import InputError
from autosparse.knobs import Config
from autosparse.ops import registry
from autosparse.records import queries
from autosparse.records.location import Database
from autosparse.records.queries import History
from autosparse.schedule.defaults import sensible_configs, variations, with_defaults
from autosparse.schedule.pin import Pin
from autosparse.search.model import CostModel
from autosparse.search.sampler import ModelSampler, SpaceExhausted, measured
from autosparse.search.space import Space
from autosparse.workload import Workload

_RELATED_WORKLOADS = 40


def standing_winners(db: Database, workload: Workload, pin: Pin) -> list[Config]:
    """They join the run-off, so that a narrower search cannot unseat a better config."""
    records = (queries.best_record(db, workload, each) for each in (Pin(), pin))
    return list(dict.fromkeys(with_defaults(record.config, workload) for record in records if record))


class Study:
    def __init__(
        self, workload: Workload, space: Space, starts: list[Config], others: list[History], seed: int
    ) -> None:
        own = History(
            workload.features, workload.signature.frame.size, workload.dtype.name, workload.threads, {}
        )
        starts = [config for config in starts if config.format in space.values["format"]]
        sampler = ModelSampler(
            space, CostModel(own, others), starts, partial(variations, workload=workload), seed
        )
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)  # it would announce the study
        try:
            self._study = optuna.create_study(sampler=sampler, direction="minimize")
        finally:
            optuna.logging.set_verbosity(verbosity)
        self._space = space
        self._open: dict[Config, optuna.Trial] = {}

    @classmethod
    def resumed(cls, workload: Workload, pin: Pin, db: Database, space: registry.Space, seed: int) -> "Study":
        if not isinstance(seed, Integral) or seed < 0:
            raise InputError(f"seed must be an integer of at least 0, got {seed!r}")
        choices, starts = Space(workload, pin, space), sensible_configs(workload, pin)
        others = queries.related_histories(db, workload, GENERATOR_VERSION, _RELATED_WORKLOADS)
        study = cls(workload, choices, starts, others, int(seed))
        for config, ratio in queries.own_trials(db, workload, GENERATOR_VERSION).items():
            study.tell(with_defaults(config, workload), ratio)
        return study

    @property
    def ratios(self) -> dict[Config, float | None]:
        return measured(self._study)

    def ask(self) -> Config | None:
        """The next config to measure, or None if there is none left."""
        try:
            trial = self._study.ask()
        except SpaceExhausted:
            return None
        config = self._space.suggest(trial)
        trial.set_user_attr("config", config)
        self._open[config] = trial
        return config

    def ask_for(self, count: int) -> list[Config]:
        """Up to so many configs, none of which waits for another's result."""
        return list(islice(iter(self.ask, None), count))

    def tell(self, config: Config, ratio: float | None) -> None:
        """Take a config's time over the default's, or None for a failure, whether it was asked for or not."""
        state = TrialState.FAIL if ratio is None else TrialState.COMPLETE
        if config in self._open:
            self._study.tell(self._open.pop(config), ratio, state)
        else:
            self._study.add_trial(create_trial(state=state, value=ratio, user_attrs={"config": config}))
