"""The Optuna study of one workload. It lives in memory, and starts from what the log holds."""

from functools import partial

import optuna
from optuna.trial import TrialState, create_trial

from autosparse.knobs import Config
from autosparse.records.queries import History
from autosparse.schedule.defaults import variations
from autosparse.search.model import CostModel
from autosparse.search.sampler import ModelSampler, SpaceExhausted, measured
from autosparse.search.space import Space
from autosparse.workload import Workload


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

    def tell(self, config: Config, ratio: float | None) -> None:
        """Take a config's time over the default's, or None for a failure, whether it was asked for or not."""
        state = TrialState.FAIL if ratio is None else TrialState.COMPLETE
        if config in self._open:
            self._study.tell(self._open.pop(config), ratio, state)
        else:
            self._study.add_trial(create_trial(state=state, value=ratio, user_attrs={"config": config}))
