"""One tuning run: trials until the limits are reached, then a run-off among the best."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass

from autosparse.codegen.cpu import GENERATOR_VERSION
from autosparse.dispatch import build_program
from autosparse.errors import InputError, TuningError
from autosparse.knobs import Config
from autosparse.measure.bench import Bench, Build, finalist_count
from autosparse.measure.result import Result
from autosparse.measure.worker import Worker, WorkerFailure
from autosparse.records import queries
from autosparse.records.location import Database
from autosparse.records.record import Record
from autosparse.records.writer import Writer
from autosparse.schedule.defaults import default_config, sensible_configs, with_defaults
from autosparse.schedule.pin import Pin
from autosparse.search.limits import Limits
from autosparse.search.sampler import leaders
from autosparse.search.space import Space
from autosparse.search.study import Study
from autosparse.workload import Workload

_RELATED_WORKLOADS = 40
_RUNOFF_SHARE = 0.1  # of the time spent
# A trial counts as hung after so many seconds, and so many times what the default took to set up.
_LEAST_PATIENCE, _PATIENCE_PER_SETUP = 20.0, 20

Listener = Callable[[Config, Result], None]


@dataclass(frozen=True)
class Outcome:
    record: Record
    trials: int  # in this run
    failures: int
    seconds: float

    @property
    def calls_to_repay(self) -> int | None:
        """After how many calls the time saved over the default exceeds the time spent tuning."""
        saved = self.record.baselines["default"] - self.record.seconds
        return int(self.seconds / saved) + 1 if saved > 0 else None


class Tuner:
    def __init__(
        self,
        workload: Workload,
        pin: Pin,
        *,
        name: str = "",
        db: Database = None,
        space: str | os.PathLike[str] | None = None,
        seed: int = 0,
        build: Build = build_program,
    ) -> None:
        if not isinstance(seed, int) or seed < 0:
            raise InputError(f"seed must be an integer of at least 0, got {seed!r}")
        self._workload, self._pin, self._db, self._seed, self._build = workload, pin, db, seed, build
        self._default = default_config(workload)
        choices, starts = Space(workload, pin, space), sensible_configs(workload, pin)
        self._log = Writer(db, workload, GENERATOR_VERSION)
        self._log.add_workload(name)
        others = queries.related_histories(db, workload, GENERATOR_VERSION, _RELATED_WORKLOADS)
        self._study = Study(workload, choices, starts, others, seed)
        for config, ratio in queries.own_trials(db, workload, GENERATOR_VERSION).items():
            self._study.tell(with_defaults(config, workload), ratio)
        # The standing winners join the run-off, so that a narrower search cannot unseat a better config.
        records = (queries.best_record(db, workload, each) for each in (Pin(), pin))
        self._standing = [with_defaults(record.config, workload) for record in records if record]
        self._results: list[Result] = []

    def run(
        self, worker: Worker, limits: Limits, listener: Listener = lambda config, result: None
    ) -> Outcome:
        self._listener = listener
        baselines, setup_seconds = self._measure_baselines(worker, limits)
        self._search(worker, limits, patience=max(_LEAST_PATIENCE, _PATIENCE_PER_SETUP * setup_seconds))
        self._run_off(worker, limits, baselines)
        if (record := queries.best_record(self._db, self._workload, self._pin)) is None:
            details = {result.detail for result in self._results} or {"none was left to try"}
            raise TuningError(f"no {self._pin.name} kernel worked: {'; '.join(sorted(details))}")
        failures = sum(result.status != "ok" for result in self._results)
        return Outcome(record, len(self._results), failures, limits.elapsed)

    def _measure_baselines(self, worker: Worker, limits: Limits) -> tuple[dict[str, float], float]:
        started = limits.elapsed
        try:
            worker.host(Bench, self._workload, self._default, self._build, self._seed)
            baselines = worker.call("baselines")
        except WorkerFailure as failure:
            raise TuningError(f"the default kernel could not be measured: {failure}") from None
        self._log.add_baselines(baselines)
        if self._pin.admits(self._default) and self._default not in self._study.ratios:
            self._finish(self._default, Result("ok", baselines["default"], 1.0))
        return baselines, limits.elapsed - started

    def _search(self, worker: Worker, limits: Limits, patience: float) -> None:
        durations = [0.0]
        while len(self._results) < limits.trials:
            started, must = limits.elapsed, not self._finalists()
            expected = sum(durations[-4:]) / len(durations[-4:])
            if limits.seconds_left < _RUNOFF_SHARE * started + expected and not (must and len(durations) < 4):
                return
            if (config := self._study.ask()) is None:
                return
            # A hung trial may take half of what is left, so that the search still goes on after it.
            timeout = (
                patience if must else min(patience, max(limits.seconds_left / 2, 4 * max(durations), 2.0))
            )
            try:
                result = worker.call("trial", config, timeout=timeout)
            except WorkerFailure as failure:
                result = Result(failure.status, detail=failure.detail)
            else:
                durations.append(limits.elapsed - started)
            self._finish(config, result)

    def _finish(self, config: Config, result: Result) -> None:
        self._log.add_trial(config, result)
        self._study.tell(config, result.ratio)
        self._results.append(result)
        self._listener(config, result)

    def _finalists(self) -> list[Config]:
        return [c for c in leaders(self._study.ratios) if self._pin.admits(c)][
            : finalist_count(self._workload)
        ]

    def _run_off(self, worker: Worker, limits: Limits, baselines: dict[str, float]) -> None:
        configs = [c for c in dict.fromkeys(self._finalists() + self._standing) if c != self._default]
        try:
            worker.call("prepare", configs, timeout=_LEAST_PATIENCE + 10 * limits.elapsed)
            wanted = max(0.4, 2 * _RUNOFF_SHARE * limits.elapsed)
            seconds = max(0.1, min(limits.seconds_left - 0.1, wanted))
            times = worker.call("runoff", seconds, timeout=_LEAST_PATIENCE + 10 * limits.elapsed)
        except WorkerFailure as failure:
            raise TuningError(f"a kernel that had passed failed in the run-off: {failure}") from None
        self._log.add_runoff(times, baselines | {"default": times[self._default]})
