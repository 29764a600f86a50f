"""What a run's trials say about the configs that it has not tried.

The model's error is taken as a Gaussian process over the knobs: configs that differ in few of them
have nearly the same error. That learns from a handful of trials, as trees cannot, and says how sure it is.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from autosparse.backends.configs import KNOBS
from autosparse.formats import FORMATS
from autosparse.knobs import Config

# All are in logarithms of time, and were fitted to the errors of a model on matrices that it had not seen.
_NOISE = 0.03  # of a trial
_LEVEL = 0.3  # an error that all configs share
_SCALE = 0.4  # of the model's differences, which may all be too large or too small
_DOUBT, _FAR = 4, 0.7  # the error grows so fast with the distance behind the favourite, up to here
_WEIGHTS = 0.4 * np.array(
    [1, *(knob.relevance for knob in KNOBS.values())]
)  # of the format, and of each knob


@dataclass(frozen=True)
class GaussianProcess:
    """Of each config's time over the leader's, so that the leader's near twins promise nothing."""

    mean: np.ndarray
    deviation: np.ndarray

    @classmethod
    def of(
        cls, places: np.ndarray, prior: np.ndarray, observed: Sequence[float], error: float
    ) -> GaussianProcess:
        """The first places have been observed. NaN is a trial that is still under way.

        One observation is taken in at a time, without BLAS, whose threads would spin on into a timing.
        """
        errors = error * (1 + _DOUBT * np.minimum(prior - prior.min(), _FAR))
        mean, factors = prior.copy(), np.zeros((len(observed), len(prior)))

        def covariance_with(n: int) -> np.ndarray:
            distance = np.einsum("mk,k->m", np.minimum(abs(places - places[n]), 1), _WEIGHTS)
            at_first = errors * errors[n] * np.exp(-distance) + _LEVEL**2 + _SCALE**2 * prior * prior[n]
            return at_first - np.einsum("k,km->m", factors[:, n], factors)

        for n, value in enumerate(observed):
            covariance = covariance_with(n)
            spread = math.sqrt(covariance[n] + _NOISE**2)
            factors[n] = covariance / spread
            if not math.isnan(value):
                mean += factors[n] * (value - mean[n]) / spread
        leader = int(mean[: len(observed) or 1].argmin())
        variance = errors**2 + _LEVEL**2 + (_SCALE * prior) ** 2 - (factors**2).sum(axis=0)
        variance += variance[leader] - 2 * covariance_with(leader)
        return cls(mean - mean[leader], np.sqrt(np.maximum(variance, 1e-9)))

    def expected_gain(self, beyond: float = 0.0) -> np.ndarray:
        z = -(self.mean + beyond) / self.deviation
        return self.deviation * (z * ndtr(z) + np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi))


def place_of(config: Config) -> list[float]:
    """Values of a knob are a whole step apart, unless they are numbers within a factor of four."""

    def along(name: str) -> float:
        value = config.get(name, KNOBS[name].default)
        return math.log2(value or 1 / 4) / 2 if type(value) is int else KNOBS[name].encode(value)

    return [list(FORMATS).index(config.format), *map(along, KNOBS)]
