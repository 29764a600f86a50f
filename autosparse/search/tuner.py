"""One tuning run: a study proposes candidates, a runner measures them, and the log keeps the results."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from autosparse.backends import backend_for
from autosparse.backends.codegen import GENERATOR_VERSION
from autosparse.errors import TuningError
from autosparse.formats import declarations
from autosparse.measure.limits import Limits
from autosparse.measure.result import ProgressListener
from autosparse.measure.trials import Trials
from autosparse.records import queries
from autosparse.records.connection import require_writable, with_retries
from autosparse.records.location import Database
from autosparse.records.writer import journal_in
from autosparse.schedule.pin import Pin
from autosparse.schedule.workload import Workload
from autosparse.search.outcome import Outcome
from autosparse.search.runner import Runner, make_bench
from autosparse.search.study import Study, standing_winners

_POLL = 0.1  # seconds between attempts to reserve a busy device


class Tuner:
    """A tuner searches for one workload's best config."""

    def __init__(
        self,
        workload: Workload,
        pin: Pin,
        *,
        name: str = "",
        db: Database = None,
        seed: int = 0,
        bench: Callable[[Workload, int, Sequence[Any]], Any] = make_bench,
        **search: Any,
    ) -> None:
        """Prepare the search. The keywords in `search` go to `Study.resumed`."""
        self._workload, self._pin, self._db, self._name = workload, pin, db, name
        self._study = Study.resumed(workload, pin, db, seed=seed, **search)
        self._make_bench = partial(bench, workload, int(seed), declarations())
        self._standing = standing_winners(db, workload, pin)
        require_writable(db)

    def run(
        self,
        runner: Runner,
        limits: Limits,
        listener: ProgressListener | None = None,
        *,
        builds_after: int = 0,
    ) -> Outcome:
        """Search within the limits, and leave time in them for the caller to build `builds_after` kernels."""
        workload, listener = self._workload, listener or ProgressListener()
        backend, journal = backend_for(workload.device), journal_in(self._db, workload, GENERATOR_VERSION)
        trials = Trials(runner, journal, self._study, backend.default(workload), self._standing, listener)
        if not runner.reserve(workload):
            listener.waiting()
            with limits.paused():
                while not runner.reserve(workload):
                    time.sleep(_POLL)
        try:
            journal.add_workload(self._name)
            trials.run(
                self._make_bench, limits, builds_at_once=backend.builds_at_once(), builds_after=builds_after
            )
        finally:
            runner.release()
        if (record := with_retries(lambda: queries.best_record(self._db, workload, self._pin))) is None:
            details = {result.detail for result in trials.results} or {"none was left to try"}
            raise TuningError(f"no kernel worked: {'; '.join(sorted(details))}")
        failures = sum(result.status != "ok" for result in trials.results)
        return Outcome(record, len(trials.results), failures, limits.elapsed, self._untuned(trials))

    def _untuned(self, trials: Trials) -> dict[str, float]:
        """Return the seconds of the predicted kernel, or else of the default, and those of any peer."""
        seconds, predicted = dict(trials.baselines), self._study.predicted
        if predicted and (ratio := self._study.ratios.get(predicted)):
            seconds["predicted"] = trials.runoff.get(predicted, ratio * seconds["default"])
            del seconds["default"]
        return seconds
