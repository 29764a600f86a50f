"""When a search stops."""

import math
import time
from numbers import Integral, Real

from autosparse.errors import InputError

DEFAULT_BUDGET = 20.0


class Limits:
    """Seconds from `started` (by `time.monotonic`), a number of trials, or both."""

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

    def progress(self, trials: int) -> float:
        return min(1.0, max(self.elapsed / self.budget, trials / self.trials))
