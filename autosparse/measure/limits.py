"""A search's limits: when it stops, and how it divides its time."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Integral, Real

from autosparse.errors import InputError

DEFAULT_BUDGET = 20.0

_RUNOFF_SHARE = 0.1  # of the time spent
_WORKER_START = 2.5  # seconds, most of them to import TVM
# A trial counts as hung after this many seconds or this many times the set-up's, whichever is longer.
_LEAST_PATIENCE, _PATIENCE_PER_SETUP = 20.0, 20


def check_search(sampler: object, seed: object) -> None:
    if sampler not in ("model", "tpe", "random"):
        raise InputError(f"sampler must be model, tpe or random; got {sampler!r}")
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**32:
        raise InputError(f"seed must be an integer from 0 to {2**32 - 1}, got {seed!r}")


class Limits:
    """A budget of seconds from `started` (by `time.monotonic`), a number of trials, or both."""

    def __init__(self, started: float, budget: float | None, trials: int | None) -> None:
        if budget is not None and not (isinstance(budget, Real) and 0 < budget < math.inf):
            raise InputError(f"budget must be a positive number of seconds, got {budget!r}")
        if trials is not None and not (isinstance(trials, Integral) and trials > 0):
            raise InputError(f"trials must be a positive integer, got {trials!r}")
        self.started = started
        self.budget = budget or (math.inf if trials else DEFAULT_BUDGET)
        self.trials = trials or math.inf

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    @property
    def seconds_left(self) -> float:
        return self.budget - self.elapsed

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the time in this block out of the budget."""
        elapsed = self.elapsed
        yield
        self.started = time.monotonic() - elapsed

    def progress(self, trials: int) -> float:
        """Return the share of the search that is done, from 0 to 1."""
        return min(1.0, max(self.elapsed / self.budget, trials / max(self.trials, 1)))


@dataclass
class TimeBudget:
    """An estimate of what still fits in the budget, from how long things have taken so far."""

    limits: Limits
    setup: float  # the seconds that it took to make the operands and measure the baselines
    builds_after: int  # the kernels that the caller will build afterwards, within the same budget
    trials: list[float] = field(default_factory=list)  # the seconds that each one took

    @property
    def typical_trial(self) -> float:
        """The mean duration of recent trials.

        That is mostly packing and compiling, so it also predicts a build.
        """
        recent = self.trials[-8:]
        return sum(recent) / len(recent) if recent else 0.0

    @property
    def seconds_left(self) -> float:
        return self.limits.seconds_left - self.builds_after * self.typical_trial

    def allows(self, *, builds: int, restart: bool) -> bool:
        """Return whether a run-off would still fit after this many builds, and perhaps a new worker."""
        needed = builds * self.typical_trial
        if restart:
            needed += _WORKER_START + self.setup
        return self.seconds_left > needed + _RUNOFF_SHARE * self.limits.elapsed

    @property
    def runoff_seconds(self) -> tuple[float, float]:
        """How long the run-off should take, and how long it may if other processes disturb it."""
        wanted, left = max(0.7, 2 * _RUNOFF_SHARE * self.limits.elapsed), max(0.1, self.seconds_left - 0.05)
        return min(wanted, left), min(2 * wanted, left)

    @property
    def patience(self) -> float:
        """The seconds after which a trial counts as hung."""
        return max(_LEAST_PATIENCE, _PATIENCE_PER_SETUP * self.setup)

    @property
    def least_timeout(self) -> float:
        """The shortest timeout that proves anything: a trial that is stopped sooner may only be slow."""
        return min(self.patience, max(2.0, 4 * max(self.trials, default=self.setup)))

    @property
    def trial_timeout(self) -> float:
        """The next trial's timeout. It is about half of what is left, so a search survives a hung trial."""
        return min(self.patience, max(self.seconds_left / 2, self.least_timeout), self.seconds_left)
