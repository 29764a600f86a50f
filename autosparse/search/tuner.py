"""One tuning run: trials until the limits are reached, then a run-off among the best."""

from __future__ import annotations

import math
import time
from typing import Any

from autosparse.backends.codegen import GENERATOR_VERSION
from autosparse.backends.cpu.backend import build_candidate
from autosparse.backends.cuda.bench import GpuBench
from autosparse.backends.cuda.modules import load_task
from autosparse.backends.defaults import default_config
from autosparse.errors import TuningError
from autosparse.formats import declarations
from autosparse.hardware.devices import allowed_threads
from autosparse.knobs import Config
from autosparse.measure.bench import Bench, Build, room_for_leaders
from autosparse.measure.limits import Limits, TimeBudget
from autosparse.measure.result import Result
from autosparse.measure.worker import WorkerFailure
from autosparse.records import queries
from autosparse.records.connection import patiently, require_writable
from autosparse.records.location import Database
from autosparse.records.writer import journal_in
from autosparse.schedule.pin import Pin
from autosparse.schedule.workload import Workload
from autosparse.search.outcome import Outcome, ProgressListener
from autosparse.search.runner import Runner
from autosparse.search.sampler import leaders
from autosparse.search.study import Study, standing_winners

_POLL = 0.1  # seconds between looks at cores that are taken


class Tuner:
    def __init__(
        self,
        workload: Workload,
        pin: Pin,
        *,
        name: str = "",
        db: Database = None,
        seed: int = 0,
        build: Build | None = None,
        **search: Any,
    ) -> None:
        """`search` is for `Study.resumed`."""
        self._workload, self._pin, self._db = workload, pin, db
        self._bench = GpuBench if workload.on_gpu else Bench
        self._build: Build = build or (load_task if workload.on_gpu else build_candidate)
        self._default = default_config(workload)
        self._study, self._seed = Study.resumed(workload, pin, db, seed=seed, **search), int(seed)
        self._standing = standing_winners(db, workload, pin)
        require_writable(db)
        self._log, self._name = journal_in(db, workload, GENERATOR_VERSION), name
        self._asked: list[Config] = []
        self._results: list[Result] = []

    def run(
        self,
        worker: Runner,
        limits: Limits,
        listener: ProgressListener | None = None,
        *,
        builds_after: int = 0,
    ) -> Outcome:
        """`builds_after` is how many kernels the caller will go on to build within the budget."""
        self._worker, self._listener = worker, listener or ProgressListener()
        if not worker.reserve(self._workload):
            self._listener.waiting()
            with limits.paused():
                while not worker.reserve(self._workload):
                    time.sleep(_POLL)
        try:
            return self._run(limits, builds_after)
        finally:
            worker.release()

    def _run(self, limits: Limits, builds_after: int) -> Outcome:
        self._log.add_workload(self._name)
        started = limits.elapsed
        baselines = self._measure_baselines()
        pace = TimeBudget(limits, setup=limits.elapsed - started, builds_after=builds_after)
        self._search(pace)
        self._run_off(pace, baselines)
        if (record := patiently(lambda: queries.best_record(self._db, self._workload, self._pin))) is None:
            details = {result.detail for result in self._results} or {"none was left to try"}
            raise TuningError(f"no kernel worked: {'; '.join(sorted(details))}")
        failures = sum(result.status != "ok" for result in self._results)
        return Outcome(record, len(self._results), failures, limits.elapsed)

    def _measure_baselines(self) -> dict[str, float]:
        try:
            self._worker.host(
                self._bench, self._workload, self._default, self._build, self._seed, declarations()
            )
            baselines = self._worker.call("baselines")
        except WorkerFailure as failure:
            raise TuningError(f"the default kernel could not be measured: {failure}") from None
        self._log.add_baselines(baselines)
        if self._pin.admits(self._default) and self._default not in self._study.ratios:
            self._finish(self._default, Result("ok", baselines["default"], 1.0))
        return baselines

    def _search(self, pace: TimeBudget) -> None:
        rebuilds = len(self._standing) + (room_for_leaders(self._workload) == 0)  # for the run-off
        while len(self._results) < pace.limits.trials:
            if pace.limits.trials == math.inf and not self._study.expects_gain:
                return
            empty_handed = not self._results and not self._finalists()
            if not empty_handed and not pace.allows(builds=1 + rebuilds, restart=not self._worker.is_alive):
                return
            started = pace.limits.elapsed
            if (config := self._next(pace)) is None:
                return
            timeout = pace.patience if empty_handed else pace.trial_timeout
            result = self._worker.attempt("trial", config, timeout=timeout)
            if result.status == "timeout" and timeout < pace.least_timeout:
                return  # the budget ran out, which says nothing about the config
            if result.status == "ok":
                pace.trials.append(pace.limits.elapsed - started)
            self._finish(config, result)

    def _run_off(self, pace: TimeBudget, baselines: dict[str, float]) -> None:
        """Without time for one, the earlier winner or the fastest trial stands."""
        finalists = self._finalists()
        needed = dict.fromkeys(finalists[:1] + self._standing)
        ready: list[Config] = []
        for config in needed | dict.fromkeys(finalists):
            if not self._worker.is_alive and not pace.allows(builds=len(needed), restart=True):
                return
            if config != self._default and (config in needed or pace.seconds_left > pace.typical_trial):
                if (result := self._worker.attempt("prepare", config, timeout=pace.patience)).status == "ok":
                    ready.append(config)
                else:
                    self._finish(config, result)
        try:
            seconds = pace.runoff_seconds
            times = self._worker.call("runoff", ready, seconds, timeout=seconds + pace.patience)
        except WorkerFailure as failure:
            raise TuningError(f"kernels that had passed failed in the run-off: {failure}") from None
        self._log.add_runoff(times, baselines | {"default": times[self._default]})

    def _next(self, pace: TimeBudget) -> Config | None:
        """nvcc takes seconds, so a GPU's candidates are chosen a few at a time and built side by side."""
        if not self._asked:
            count = min(
                allowed_threads() if self._workload.on_gpu else 1, pace.limits.trials - len(self._results)
            )
            self._asked = self._study.ask_for(int(count))
            if len(self._asked) > 1:
                self._worker.attempt("prebuild", self._asked, timeout=pace.patience)
        return self._asked.pop(0) if self._asked else None

    def _finish(self, config: Config, result: Result) -> None:
        self._log.add_trial(config, result)
        self._study.tell(config, result.ratio)
        self._results.append(result)
        self._listener.logged(config, result)

    def _finalists(self) -> list[Config]:
        admitted = [config for config in leaders(self._study.ratios) if self._pin.admits(config)]
        return admitted[: max(1, room_for_leaders(self._workload))]
