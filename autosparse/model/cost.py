"""The cost model: boosted trees, with a summary of the workloads that they were trained on."""

from __future__ import annotations

import heapq
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from autosparse.concurrency.lazy import cached_property
from autosparse.errors import InputError
from autosparse.knobs import Config
from autosparse.matrix.integers import ceil_div
from autosparse.model.boosting import xgboost
from autosparse.model.inputs import features_in, table
from autosparse.model.openmp import on_a_new_thread
from autosparse.model.ranking import Examples, boost
from autosparse.records.cases import Case, History

_FORMAT, _ATTRIBUTE = 3, "autosparse"  # the metadata's version, and the XGBoost attribute that holds it
_FRESH = {"max_depth": 10, "eta": 0.06, "subsample": 0.8, "colsample_bynode": 0.2}
_FINE_TUNING = {"max_depth": 4, "eta": 0.15, "reg_lambda": 10, "subsample": 1, "max_bin": 32}
_FRESH_ROUNDS, _EXAMPLES_PER_ROUND = 800, 20
# Timings are noisy, so a leaf needs this weight of examples or, in a small log, this share of them.
_LEAF_WEIGHT, _LEAF_SHARE = 12, 0.001
_MIN_TRIALS = 8  # for a workload to count as seen
_MIN_WORKLOADS = 3  # of one kind and setting, for the model to be familiar with them


class SeenWorkload(NamedTuple):
    """A summary of one workload in the training set."""

    kind: str
    setting: str
    position: Sequence[float]
    winner: dict[str, Any]

    def is_same_as(self, other: SeenWorkload) -> bool:
        return (self.kind, self.setting, self.position) == (other.kind, other.setting, other.position)


@dataclass(frozen=True)
class CostModel:
    """A model that scores configs. Scores are logarithms of time, comparable only within one workload."""

    trees: xgboost.Booster | None = None
    seen: list[SeenWorkload] = field(default_factory=list)

    def trained_on(self, histories: Sequence[History], max_rounds: int = _FRESH_ROUNDS) -> CostModel:
        """Return a model with more trees, which correct this one's errors on the histories."""
        examples = Examples.of(histories, self._names)
        if not len(examples.cost):
            return self
        rounds = min(max_rounds, ceil_div(len(examples.cost), _EXAMPLES_PER_ROUND))
        fresh = _FRESH | {"min_child_weight": min(_LEAF_WEIGHT, _LEAF_SHARE * len(examples.cost))}
        trees = boost(examples, rounds, self.trees, **(fresh if self.trees is None else _FINE_TUNING))
        seen = [
            SeenWorkload(
                h.case.kind, _setting(h.case), [round(x, 2) for x in h.case.position], dict(h.winner)
            )
            for h in histories
            if h.winner and len(h.ratios) >= _MIN_TRIALS
        ]
        earlier = [old for old in self.seen if not any(map(old.is_same_as, seen))]
        return CostModel(trees, earlier + seen)

    def scores(self, case: Case, configs: Sequence[Config]) -> np.ndarray:
        """Return each config's score, where lower is faster.

        All are zero if the model does not know the case.
        """
        if self.trees is None or not configs or not self.knows(case):
            return np.zeros(len(configs))
        return self.trees.inplace_predict(table(case, configs, self._names)).astype(np.float64)

    def knows(self, case: Case) -> bool:
        """Return whether the model can score the case.

        It can if it is familiar with the case. For float32 and float64 on a CPU, it is enough to have seen
        the operator on any CPU.
        """
        carries_over = case.cpu is not None and case.dtype in ("float32", "float64")
        return (carries_over and any(seen.kind == case.kind for seen in self.seen)) or self.is_familiar(case)

    def has_never_seen(self, name: str) -> bool:
        """Return whether its trees were grown without this input, such as a knob or "format csr"."""
        return self.trees is not None and name not in self._names

    def is_familiar(self, case: Case) -> bool:
        """Return whether the model has seen enough workloads of this kind, device, threads and dtype."""
        setting = _setting(case)
        return sum(seen.kind == case.kind and seen.setting == setting for seen in self.seen) >= _MIN_WORKLOADS

    def winners_near(self, case: Case, count: int) -> list[Config]:
        """Return the winners of the most similar training workloads."""
        alike = (seen for seen in self.seen if seen.kind == case.kind)
        nearest = heapq.nsmallest(count, alike, key=lambda seen: math.dist(seen.position, case.position))
        return [Config(seen.winner) for seen in nearest]

    def drivers(self, case: Case, config: Config, other: Config, count: int) -> dict[str, float]:
        """Return the features that do most to rank `config` ahead of `other`, with their values."""
        assert self.trees is not None
        matrix = xgboost.DMatrix(
            table(case, [config, other], self._names), feature_names=self._names, nthread=1
        )
        ours, theirs = self.trees.predict(matrix, pred_contribs=True)
        contributions = dict(zip(self._names, ours - theirs, strict=False))
        values = features_in(case, config)
        helping = [name for name, amount in contributions.items() if name in values and amount < 0]
        return {name: values[name] for name in sorted(helping, key=contributions.__getitem__)[:count]}

    def to_bytes(self) -> bytes:
        """Return the model in XGBoost's binary JSON format."""
        assert self.trees is not None
        self.trees.set_attr(**{_ATTRIBUTE: json.dumps({"format": _FORMAT, "seen": self.seen})})
        return bytes(self.trees.save_raw("ubj"))

    @classmethod
    def from_bytes(cls, content: bytes) -> CostModel:
        try:
            trees = on_a_new_thread(lambda: xgboost.Booster(model_file=bytearray(content or b" ")))
            metadata = json.loads(trees.attr(_ATTRIBUTE) or "")
            version, seen = metadata["format"], [SeenWorkload(*line) for line in metadata["seen"]]
        except (ValueError, TypeError, KeyError):
            raise InputError("it is damaged, or was not written by `autosparse train`") from None
        if version not in range(1, _FORMAT + 1):  # each adds inputs, which an older release would lack
            raise InputError(f"it is from a newer autosparse (format {version}): upgrade")
        trees.set_param({"nthread": 1})
        return cls(trees, seen)

    @cached_property
    def _names(self) -> list[str]:
        return [] if self.trees is None else list(self.trees.feature_names or ())


def _setting(case: Case) -> str:
    setting = f"{case.device}, {case.threads} threads, {case.dtype}"
    return f"{setting}, any width" if case.width is None else setting
