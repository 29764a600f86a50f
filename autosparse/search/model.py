"""The XGBoost model that ranks configs before they are measured."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np
import xgboost

from autosparse.dtypes import numpy_dtype
from autosparse.formats import FORMATS
from autosparse.knobs import Config
from autosparse.records.queries import History
from autosparse.schedule.knobs import KNOBS

_SLOWEST = 3.0  # times the default; failures count as this, and how much worse a config is tells nothing
_PARAMETERS = {"nthread": 1, "base_score": 0.0, "verbosity": 0, "max_bin": 32}  # more threads would spin on


class CostModel:
    """Predicts the logarithm of a config's time over the default's.

    One set of trees learns from the log's other workloads, once. A second, small enough to be
    trained again after every trial, learns what the first gets wrong about this workload.
    """

    def __init__(self, own: History, others: Sequence[History]) -> None:
        self._own = own
        self._encoded: dict[Config, list[float]] = {}
        self._correction: xgboost.Booster | None = None
        rows = [encode(config, history) for history in others for config in history.ratios]
        costs = _costs(ratio for history in others for ratio in history.ratios.values())
        self._prior = _train(np.array(rows), costs, rounds=60, max_depth=6, eta=0.15) if rows else None

    def learn(self, ratios: dict[Config, float | None]) -> None:
        if ratios:
            inputs = self._inputs(list(ratios))
            errors = _costs(ratios.values()) - _predict(self._prior, inputs)
            self._correction = _train(inputs, errors, rounds=16, max_depth=4, eta=0.35, reg_lambda=0.3)

    def predict(self, configs: Sequence[Config]) -> np.ndarray:
        inputs = self._inputs(configs)
        return _predict(self._prior, inputs) + _predict(self._correction, inputs)

    def _inputs(self, configs: Sequence[Config]) -> np.ndarray:
        for config in configs:
            if config not in self._encoded:
                self._encoded[config] = encode(config, self._own)
        return np.array([self._encoded[config] for config in configs])


def encode(config: Config, history: History) -> list[float]:
    """The knobs, the workload, and what follows from both."""
    features, format = history.features, FORMATS[config.format].of(config)
    itemsize = numpy_dtype(history.dtype).itemsize
    band_bytes = (config["tile"] if config.get("tile_tasks") else max(history.width, 1)) * itemsize
    panel_columns = config.get("panel_kib", 0) * 1024 / band_bytes or features.cols
    return [
        *(float(config.format == name) for name in FORMATS),
        *(knob.encode(config.get(name)) for name, knob in KNOBS.items()),
        format.fill(features, config.get("order", "natural")),
        format.height * config.get("tile", 1) * itemsize,  # the bytes summed in registers
        panel_columns * features.density,  # a row's entries in a panel
        panel_columns * band_bytes,
        features.rows * history.width * itemsize,
        features.nnz * history.width / config.get("threads", 1),
        history.width * itemsize,
        history.threads,
        features.row_mean,
        math.sqrt(features.row_variance) / max(features.row_mean, 1),
        features.row_max / max(features.nnz, 1),
        features.locality,
        features.row_overlap,
        features.diagonal_share,
    ]


def _costs(ratios: Iterable[float | None]) -> np.ndarray:
    return np.log([min(ratio or _SLOWEST, _SLOWEST) for ratio in ratios])


def _train(inputs: np.ndarray, targets: np.ndarray, *, rounds: int, **settings: float) -> xgboost.Booster:
    return xgboost.train(_PARAMETERS | settings, xgboost.DMatrix(inputs, targets, nthread=1), rounds)


def _predict(trees: xgboost.Booster | None, inputs: np.ndarray) -> np.ndarray:
    return np.zeros(len(inputs)) if trees is None else trees.inplace_predict(inputs)
