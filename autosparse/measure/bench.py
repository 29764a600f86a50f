"""Checks and times the candidates for one workload. It lives in the worker process."""

from collections.abc import Callable
from functools import partial

import numpy as np

from autosparse.knobs import Config
from autosparse.measure.result import Result
from autosparse.measure.timing import time_in_turns
from autosparse.runtime.arrays import aligned_empty
from autosparse.runtime.program import Program
from autosparse.workload import Workload

Build = Callable[[Workload, Config, np.ndarray], Program]

_TRIAL_SECONDS = 0.06
_CLEAR_WINNER, _CLEAR_LOSER = 0.9, 1.25  # times the pacer
_KEPT_BYTES = 128 << 20  # of packed matrices that wait for the run-off
_MAX_FINALISTS = 6


def room_for_leaders(workload: Workload) -> int:
    """How many of the best kernels so far can stay packed."""
    packed_bytes = 2 * workload.pattern.nnz * (4 + workload.dtype.itemsize)
    return min(_MAX_FINALISTS, _KEPT_BYTES // max(packed_bytes, 1))


class Bench:
    """Operands are small random integers, whose sums are exact in any order.

    A candidate must therefore match the float64 reference to the bit, and one entry lost from a row
    of a million shows. Their speed is that of any other values.
    """

    def __init__(self, workload: Workload, default: Config, build: Build, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self._workload, self._default, self._build = workload, default, build
        self._values = _random_integers(rng, (workload.pattern.nnz,), workload.dtype)
        self._dense = _random_integers(rng, workload.input_shape, workload.dtype)
        self._out = aligned_empty(workload.output_shape, workload.dtype)
        self._expected = self._reference()
        self._default_call = self._verified(default)
        self._leaders: dict[Config, tuple[float, Callable[[], object]]] = {}
        # A machine's speed drifts, and not alike for all kernels. So each candidate is timed in turns
        # with the last clear winner, which is both the one to beat and the most like it.
        self._pacer = (1.0, self._default_call)

    def baselines(self) -> dict[str, float]:
        default, scipy = time_in_turns([self._default_call, self._scipy_call()], _TRIAL_SECONDS)
        return {"default": default, "scipy": scipy}

    def trial(self, config: Config) -> Result:
        try:
            call = self._verified(config)
        except WrongAnswer as error:
            return Result("wrong", detail=str(error))
        pacer_ratio, pacer = self._pacer
        seconds, pace = time_in_turns(
            [call, pacer], _TRIAL_SECONDS, give_up=lambda times: times[0] > _CLEAR_LOSER * times[1]
        )
        ratio = seconds / pace * pacer_ratio
        self._leaders[config] = (ratio, call)
        room = room_for_leaders(self._workload)
        if room and seconds < _CLEAR_WINNER * pace:
            self._pacer = (ratio, call)
        if len(self._leaders) > room:
            del self._leaders[max(self._leaders, key=lambda c: self._leaders[c][0])]
        return Result("ok", seconds, ratio)

    def prepare(self, config: Config) -> Result:
        """Have a config ready for `runoff`, built and checked again if it was not kept."""
        try:
            if config not in self._leaders:
                self._leaders[config] = (1.0, self._verified(config))
        except WrongAnswer as error:
            return Result("wrong", detail=str(error))
        return Result("ok")

    def runoff(self, configs: list[Config], seconds: float) -> dict[Config, float]:
        """The times of these configs, and of the default."""
        calls = {c: self._leaders[c][1] if c in self._leaders else self._verified(c) for c in configs}
        calls[self._default] = self._default_call
        return dict(zip(calls, time_in_turns(list(calls.values()), seconds), strict=True))

    def _verified(self, config: Config) -> Callable[[], object]:
        call = partial(self._build(self._workload, config, self._values), self._dense, self._out)
        self._out.fill(np.nan)
        call()
        if wrong := np.count_nonzero(self._out != self._expected):
            raise WrongAnswer(f"{wrong} of {self._out.size} elements differ from the reference")
        return call

    def _scipy_call(self) -> Callable[[], object]:
        return partial(
            self._workload.op.reference, self._workload.pattern.to_scipy(self._values), self._dense
        )

    def _reference(self) -> np.ndarray:
        """In float64, a few features at a time so as to need little memory."""
        workload = self._workload
        matrix = workload.pattern.to_scipy(self._values.astype(np.float64))
        expected = np.empty((matrix.shape[0], workload.width), workload.dtype)
        dense = self._dense.reshape(matrix.shape[1], workload.width)
        for at in range(0, workload.width, 16):
            expected[:, at : at + 16] = workload.op.reference(
                matrix, dense[:, at : at + 16].astype(np.float64)
            )
        return expected.reshape(workload.output_shape)


class WrongAnswer(Exception):
    """A kernel's result is not the reference's."""


def _random_integers(rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Odd numbers from -15 to 15. None is zero, which would hide a mistake."""
    array = aligned_empty(shape, dtype)
    array[...] = rng.integers(-16, 16, shape, np.int8) | 1
    return array
