"""Tuning all of a model's workloads under one budget."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence

from autosparse.dispatch.usage import WorkloadCost
from autosparse.measure.journal import workload_id
from autosparse.measure.limits import Limits
from autosparse.records.location import Database
from autosparse.search.runner import LocalRunner

_LEAST_SECONDS = 1.0  # a shorter search is not worth starting
_WORKER_START = 3.0  # seconds


def tune_together(uses: Sequence[WorkloadCost], budget: float, db: Database = None) -> None:
    """Tune the costliest workload first, each with its share of the time left. The cheapest may get none."""
    whole = Limits(time.monotonic(), budget, None)
    alike = defaultdict(list)
    for use in uses:
        alike[workload_id(use.workload), repr(use.pin)].append(use)
    groups = [(sum(use.cost for use in group), group) for group in alike.values()]
    groups.sort(key=lambda pair: -pair[0])
    if not groups:
        return
    with LocalRunner() as worker:
        from autosparse.search.tuner import Tuner

        for done, (cost, group) in enumerate(groups):
            if done and whole.seconds_left < _LEAST_SECONDS:
                return
            share = whole.seconds_left * cost / (sum(cost for cost, _ in groups[done:]) or 1)
            least = _LEAST_SECONDS if done else _LEAST_SECONDS + _WORKER_START
            limits = Limits(time.monotonic(), max(share, least), None)
            outcome = Tuner(group[0].workload, group[0].pin, db=db).run(worker, limits, builds_after=1)
            for use in group:
                use.adopt(outcome.record.config)
