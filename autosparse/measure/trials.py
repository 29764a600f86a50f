"""The course of one workload's measurement: baselines, trials until the limits, and a run-off.

A search and a bundle both run this, and differ only in where the candidates come from.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from autosparse.errors import TuningError
from autosparse.knobs import Config
from autosparse.measure.bench import room_for_leaders
from autosparse.measure.journal import Journal
from autosparse.measure.limits import Limits, TimeBudget
from autosparse.measure.result import ProgressListener, Result
from autosparse.measure.worker import WorkerFailure


class BenchHost(Protocol):
    """A process that hosts a `Bench`, as a `Worker` does."""

    @property
    def is_alive(self) -> bool: ...
    @property
    def patience(self) -> float | None:
        """The seconds that setting up may take, or None for any."""

    def host(self, make: Callable[..., Any], *args: Any) -> None: ...
    def call(self, method: str, *args: Any, timeout: float | None = None) -> Any: ...
    def attempt(self, method: str, *args: Any, timeout: float) -> Result: ...


class Candidates(Protocol):
    """The source of the configs to measure."""

    @property
    def ratios(self) -> Mapping[Config, float | None]:
        """The time of each config that has been measured over the default's, or None if it failed."""

    @property
    def expects_gain(self) -> bool: ...

    def admits(self, config: Config) -> bool:
        """Return whether this config may win."""

    def ask_for(self, count: int) -> list[Config]: ...
    def tell(self, config: Config, ratio: float | None) -> None: ...


def leaders(ratios: Mapping[Config, float | None]) -> list[Config]:
    """Return the configs that work, from the fastest."""
    passed = {config: ratio for config, ratio in ratios.items() if ratio}
    return sorted(passed, key=passed.__getitem__)


class Trials:
    """The measurement of one workload, which records each result in the journal as it comes."""

    def __init__(
        self,
        worker: BenchHost,
        journal: Journal,
        candidates: Candidates,
        default: Config,
        standing: Sequence[Config],
        listener: ProgressListener,
    ) -> None:
        """Prepare a run. The `standing` configs are earlier winners, which join the run-off."""
        self._worker, self._journal, self._candidates = worker, journal, candidates
        self._default, self._standing, self._listener = default, list(standing), listener
        self._asked: list[Config] = []
        self.results: list[Result] = []
        self.baselines: dict[str, float] = {}
        self.runoff: dict[
            Config, float
        ] = {}  # seconds, from the winner down; empty if there was no time for one

    def run(
        self, make_bench: Callable[[], Any], limits: Limits, *, builds_at_once: int = 1, builds_after: int = 0
    ) -> None:
        """Measure within the limits, leaving time for the caller to build `builds_after` kernels."""
        started = limits.elapsed
        self._measure_baselines(make_bench)
        budget = TimeBudget(limits, setup=limits.elapsed - started, builds_after=builds_after)
        self._try_candidates(budget, builds_at_once)
        self._run_off(budget)

    def _measure_baselines(self, make_bench: Callable[[], Any]) -> None:
        try:
            self._worker.host(make_bench)
            self.baselines = self._worker.call("baselines", timeout=self._worker.patience)
        except WorkerFailure as failure:
            raise TuningError(f"the default kernel could not be measured: {failure}") from failure
        self._journal.add_baselines(self.baselines)
        if self._candidates.admits(self._default) and self._default not in self._candidates.ratios:
            self._record(self._default, Result("ok", self.baselines["default"], 1.0))

    def _try_candidates(self, budget: TimeBudget, builds_at_once: int) -> None:
        limits, builds = budget.limits, 1 + len(self._standing)  # the next trial's, and the run-off's
        if not room_for_leaders(self._journal.workload):
            builds += 1
        while len(self.results) < limits.trials:
            if limits.trials == math.inf and not self._candidates.expects_gain:
                return
            has_nothing = not self.results and not self._finalists()
            if not has_nothing and not budget.allows(builds=builds, restart=not self._worker.is_alive):
                return
            started = limits.elapsed
            if (config := self._next(budget, builds_at_once)) is None:
                return
            timeout = budget.patience if has_nothing else budget.trial_timeout
            result = self._worker.attempt("trial", config, timeout=timeout)
            if result.status == "timeout" and timeout < budget.least_timeout:
                return  # the time ran out, which says nothing about the config
            if result.status == "ok":
                budget.trials.append(limits.elapsed - started)
            self._record(config, result)

    def _run_off(self, budget: TimeBudget) -> None:
        """Time the best configs together. If there is no time, the earlier winner or fastest trial stands."""
        finalists = self._finalists()
        needed = dict.fromkeys(finalists[:1] + self._standing)
        ready: list[Config] = []
        for config in needed | dict.fromkeys(finalists):
            if not self._worker.is_alive and not budget.allows(builds=len(needed), restart=True):
                return
            if config != self._default and (config in needed or budget.seconds_left > budget.typical_trial):
                result = self._worker.attempt("prepare", config, timeout=budget.patience)
                if result.status == "ok":
                    ready.append(config)
                else:
                    self._record(config, result)
        try:
            seconds, most = budget.runoff_seconds
            timeout = most + budget.patience
            self.runoff = self._worker.call("runoff", ready, seconds, most, self._standing, timeout=timeout)
        except WorkerFailure as failure:
            raise TuningError(f"kernels that had passed failed in the run-off: {failure}") from failure
        self.baselines = self.baselines | {"default": self.runoff[self._default]}
        self._journal.add_runoff(self.runoff, self.baselines)

    def _next(self, budget: TimeBudget, builds_at_once: int) -> Config | None:
        """Return the next candidate. They are asked for in groups, which can be compiled together."""
        if not self._asked:
            count = min(builds_at_once, budget.limits.trials - len(self.results))
            self._asked = self._candidates.ask_for(int(count))
            if len(self._asked) > 1:
                self._worker.attempt("prebuild", self._asked, timeout=budget.patience)
        return self._asked.pop(0) if self._asked else None

    def _record(self, config: Config, result: Result) -> None:
        self._journal.add_trial(config, result)
        self._candidates.tell(config, result.ratio)
        self.results.append(result)
        self._listener.logged(config, result)

    def _finalists(self) -> list[Config]:
        admitted = [config for config in leaders(self._candidates.ratios) if self._candidates.admits(config)]
        return admitted[: max(1, room_for_leaders(self._journal.workload))]
