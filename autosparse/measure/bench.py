"""Checking and timing one workload's candidates, inside the worker process."""

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from autosparse.knobs import Config
from autosparse.measure.checks import Check, WrongAnswer
from autosparse.measure.result import Result
from autosparse.measure.runoff import ranking, undisturbed_rounds
from autosparse.measure.timing import sample, time_in_turns, typical_times
from autosparse.schedule.workload import Workload

_TRIAL_SECONDS, _CALIBRATION_SECONDS = 0.06, 0.02
_LONG_TRIAL_SECONDS = 1.0  # for long calls, where one disturbed round could otherwise pick the winner
_CALIBRATIONS = 7  # the number of times that a new incumbent is timed against the default
_CLEAR_WINNER, _CLEAR_LOSER = 0.9, 1.25  # as multiples of the incumbent's time
_KEPT_BYTES = 128 << 20  # the memory for packed matrices that wait for the run-off
_MAX_FINALISTS = 6


def room_for_leaders(workload: Workload) -> int:
    """Return how many of the best kernels so far can stay packed in memory."""
    packed_bytes = 2 * workload.pattern.nnz * (4 + workload.dtype.itemsize)
    return min(_MAX_FINALISTS, _KEPT_BYTES // max(packed_bytes, 1))


class Bench(ABC):
    """A bench verifies and times candidates.

    A back end's subclass says how a candidate is built and called, and which libraries are its peers.
    """

    timing_share = 1.0  # of the usual time for a timing. A steadier clock needs less

    def __init__(self, workload: Workload, default: Config, seed: int) -> None:
        self.workload, self._default = replace(workload, follows_limits=False), default
        self.check = self.make_check(seed)
        self._default_call = self.verified(default)
        self._leaders: dict[Config, tuple[float, Callable[[], object]]] = {}
        # A machine's speed drifts, and not alike for all kernels. So each candidate is timed in turns with
        # the incumbent, the last clear winner, which is both the one to beat and the most like it.
        self._incumbent, self._incumbent_ratios = self._default_call, [1.0] * _CALIBRATIONS

    def make_check(self, seed: int) -> Any:
        """Return the operands that candidates are run on, with their reference result."""
        return Check(self.workload, seed)

    def baselines(self) -> dict[str, float]:
        """Return the seconds of the default, and of each peer library's fastest call."""
        names, calls = zip(("default", self._default_call), *self.peers(), strict=True)
        times = self._time(calls, _TRIAL_SECONDS)
        return {name: seconds for seconds, name in sorted(zip(times, names, strict=True), reverse=True)}

    def trial(self, config: Config) -> Result:
        """Verify a config, and time it against the incumbent."""
        try:
            call = self.verified(config)
        except WrongAnswer as error:
            return Result("wrong", detail=str(error))
        seconds, incumbent_seconds = self._time(
            [call, self._incumbent],
            _TRIAL_SECONDS,
            patience=_LONG_TRIAL_SECONDS,
            give_up=lambda times: times[0] > _CLEAR_LOSER * times[1],
        )
        ratio = seconds / incumbent_seconds * self._incumbent_ratio()
        self._leaders[config] = (ratio, call)
        room = room_for_leaders(self.workload)
        if room and seconds < _CLEAR_WINNER * incumbent_seconds:
            self._incumbent, self._incumbent_ratios = call, [ratio]
        if len(self._leaders) > room:
            del self._leaders[max(self._leaders, key=lambda c: self._leaders[c][0])]
        return Result("ok", seconds, ratio)

    def prepare(self, config: Config) -> Result:
        """Make a config ready for `runoff`, by building and checking it again if it was not kept."""
        if config in self._leaders:
            return Result("ok")
        return self._attempt(lambda: self._leaders.update({config: (1.0, self.verified(config))}))

    def runoff(
        self, configs: list[Config], seconds: float, most_seconds: float, standing: Sequence[Config] = ()
    ) -> dict[Config, float]:
        """Time these configs and the default in turns, and return their seconds from the winner down.

        The default and the `standing` winners of earlier run-offs keep their places unless clearly beaten.
        """
        calls = {c: self._leaders[c][1] if c in self._leaders else self.verified(c) for c in configs}
        calls[self._default] = self._default_call
        seconds, most_seconds = seconds * self.timing_share, most_seconds * self.timing_share
        rounds = undisturbed_rounds(lambda: list(map(self.sample, calls.values())), seconds, most_seconds)
        finalists, times = list(calls), typical_times(rounds)
        incumbents = [n for n, config in enumerate(finalists) if config in (self._default, *standing)]
        return {finalists[n]: times[n] for n in ranking(rounds, times, incumbents)}

    def _time(self, calls: Sequence[Callable[[], object]], seconds: float, **options: Any) -> list[float]:
        return time_in_turns(calls, seconds * self.timing_share, sample=self.sample, **options)

    def _incumbent_ratio(self) -> float:
        """Return the incumbent's time over the default's.

        It is measured again during its first trials, or each lucky winner would flatter all that follow.
        """
        if len(self._incumbent_ratios) < _CALIBRATIONS:
            incumbent_seconds, default = self._time(
                [self._incumbent, self._default_call], _CALIBRATION_SECONDS
            )
            self._incumbent_ratios.append(incumbent_seconds / default)
        return math.exp(statistics.median(map(math.log, self._incumbent_ratios)))

    def _attempt(self, verify: Callable[[], None]) -> Result:
        try:
            verify()
        except WrongAnswer as error:
            return Result("wrong", detail=str(error))
        return Result("ok")

    @abstractmethod
    def verified(self, config: Config) -> Callable[[], object]:
        """Build a config and return its call, or raise `WrongAnswer`."""

    @abstractmethod
    def peers(self) -> list[tuple[str, Callable[[], object]]]:
        """Return other libraries' calls that do the same, each with its library's name."""

    def prebuild(self, configs: list[Config]) -> None:  # noqa: B027
        """Compile configs that are about to be tried, if that is quicker together."""

    def sample(self, call: Callable[[], object]) -> float:
        return sample(call)
