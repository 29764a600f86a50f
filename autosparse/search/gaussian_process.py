"""Estimating the times of untried configs from a run's trials.

The cost model's error is treated as a Gaussian process over the knobs: configs that differ in few knobs have
nearly the same error. Unlike trees, this learns from a handful of trials and gives its own uncertainty.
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
# The error grows at this rate with a config's predicted lag behind the top-ranked one, up to this lag.
_ERROR_GROWTH, _MAX_LAG = 4, 0.7
# The weights of the format and of each knob in the distance between two configs.
_WEIGHTS = 0.4 * np.array([1, *(knob.relevance for knob in KNOBS.values())])


@dataclass(frozen=True)
class GaussianProcess:
    """The posterior of each config's log time relative to the leader's.

    Being relative, it promises no gain from a config that is nearly the same as the leader.
    """

    mean: np.ndarray
    deviation: np.ndarray

    @classmethod
    def of(
        cls, points: np.ndarray, prior: np.ndarray, observed: Sequence[float], error: float
    ) -> GaussianProcess:
        """Condition the prior on the `observed` values of the first points. NaN marks a running trial.

        Observations are added one at a time, without BLAS, whose threads would keep spinning during a timing.
        """
        errors = error * (1 + _ERROR_GROWTH * np.minimum(prior - prior.min(), _MAX_LAG))
        mean, factors = prior.copy(), np.zeros((len(observed), len(prior)))

        def covariance_with(n: int) -> np.ndarray:
            distance = np.einsum("mk,k->m", np.minimum(abs(points - points[n]), 1), _WEIGHTS)
            prior_covariance = (
                errors * errors[n] * np.exp(-distance) + _LEVEL**2 + _SCALE**2 * prior * prior[n]
            )
            return prior_covariance - np.einsum("k,km->m", factors[:, n], factors)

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
        """Return each config's expected improvement on the leader, counting only the part above `beyond`."""
        z = -(self.mean + beyond) / self.deviation
        return self.deviation * (z * ndtr(z) + np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi))


def coordinates_of(config: Config) -> list[float]:
    """Return a config's coordinates. A knob's values are at least 1 apart, except numbers within 4x."""

    def along(name: str) -> float:
        value = config.get(name, KNOBS[name].default)
        return math.log2(value or 1 / 4) / 2 if type(value) is int else KNOBS[name].encode(value)

    return [list(FORMATS).index(config.format), *map(along, KNOBS)]
