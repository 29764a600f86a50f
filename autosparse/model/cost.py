"""The trees, with a note of what they were trained on."""

from __future__ import annotations

import heapq
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xgboost

from autosparse.errors import InputError
from autosparse.knobs import Config
from autosparse.matrix.integers import ceil_div
from autosparse.model.inputs import features_in, table
from autosparse.model.openmp import on_a_new_thread
from autosparse.model.ranking import Examples, boost
from autosparse.records.cases import Case, History

_FORMAT, _ATTRIBUTE = 2, "autosparse"  # of the note, which a saved model has as an attribute
_FRESH = {"max_depth": 7, "eta": 0.08, "subsample": 0.8, "colsample_bynode": 0.4, "min_child_weight": 4}
_FURTHER = {"max_depth": 4, "eta": 0.15, "reg_lambda": 10, "subsample": 1, "max_bin": 32}
_FRESH_ROUNDS, _EXAMPLES_PER_ROUND = 600, 20
_SEEN_FROM, _FAMILIAR_FROM = 8, 3  # trials of a workload, and workloads


class Seen(NamedTuple):
    """A workload that was trained on."""

    kind: str
    setting: str
    position: Sequence[float]
    winner: dict[str, Any]


@dataclass(frozen=True)
class CostModel:
    """Scores are logarithms of time: only their differences within one workload mean anything."""

    trees: xgboost.Booster | None = None
    seen: list[Seen] = field(default_factory=list)

    def taught(self, histories: Sequence[History], most_rounds: int = _FRESH_ROUNDS) -> CostModel:
        """With more trees, which learn what these ones get wrong."""
        examples = Examples.of(histories, self._names)
        if not len(examples.cost):
            return self
        rounds = min(most_rounds, ceil_div(len(examples.cost), _EXAMPLES_PER_ROUND))
        trees = boost(examples, rounds, self.trees, **(_FRESH if self.trees is None else _FURTHER))
        seen = [
            Seen(h.case.kind, _setting(h.case), [round(x, 2) for x in h.case.position], dict(h.winner))
            for h in histories
            if h.winner and len(h.ratios) >= _SEEN_FROM
        ]
        return CostModel(trees, self.seen + seen)

    def scores(self, case: Case, configs: Sequence[Config]) -> np.ndarray:
        if self.trees is None or not configs or not self.knows(case):
            return np.zeros(len(configs))
        return self.trees.inplace_predict(table(case, configs, self._names)).astype(np.float64)

    def knows(self, case: Case) -> bool:
        """Whether it is familiar with this, or has seen the operator on some CPU and the dtype is usual."""
        carries_over = case.cpu is not None and case.dtype in ("float32", "float64")
        return (carries_over and any(seen.kind == case.kind for seen in self.seen)) or self.is_familiar(case)

    def is_familiar(self, case: Case) -> bool:
        """Whether it has seen enough like this, on this device with so many threads."""
        wanted = case.kind, _setting(case)
        return sum(seen[:2] == wanted for seen in self.seen) >= _FAMILIAR_FROM

    def winners_near(self, case: Case, count: int) -> list[Config]:
        alike = (seen for seen in self.seen if seen.kind == case.kind)
        nearest = heapq.nsmallest(count, alike, key=lambda seen: math.dist(seen.position, case.position))
        return [Config(seen.winner) for seen in nearest]

    def drivers(self, case: Case, config: Config, other: Config, count: int) -> dict[str, float]:
        """The features that do most to rank `config` ahead of `other`, with their values."""
        assert self.trees is not None
        lines = xgboost.DMatrix(
            table(case, [config, other], self._names), feature_names=self._names, nthread=1
        )
        ours, theirs = self.trees.predict(lines, pred_contribs=True)
        pulls, values = dict(zip(self._names, ours - theirs, strict=False)), features_in(case, config)
        helping = [name for name, pull in pulls.items() if name in values and pull < 0]
        return {name: values[name] for name in sorted(helping, key=pulls.__getitem__)[:count]}

    def to_bytes(self) -> bytes:
        """XGBoost's own binary JSON."""
        assert self.trees is not None
        self.trees.set_attr(**{_ATTRIBUTE: json.dumps({"format": _FORMAT, "seen": self.seen})})
        return bytes(self.trees.save_raw("ubj"))

    @classmethod
    def from_bytes(cls, content: bytes) -> CostModel:
        try:
            trees = on_a_new_thread(lambda: xgboost.Booster(model_file=bytearray(content or b" ")))
            note = json.loads(trees.attr(_ATTRIBUTE) or "")
            version, seen = note["format"], [Seen(*line) for line in note["seen"]]
        except (ValueError, TypeError, KeyError):
            raise InputError("it is damaged, or was not written by `autosparse train`") from None
        if version not in range(1, _FORMAT + 1):  # each adds inputs, which an older release would lack
            raise InputError(f"it is from a newer autosparse (format {version}): upgrade")
        trees.set_param({"nthread": 1})
        return cls(trees, seen)

    @property
    def _names(self) -> list[str]:
        return [] if self.trees is None else list(self.trees.feature_names or ())


def _setting(case: Case) -> str:
    return f"{case.device}, {case.threads} threads, {case.dtype}{', any width' * (case.width is None)}"
