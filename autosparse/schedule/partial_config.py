"""A config whose knobs are still being chosen, on any target."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from autosparse.concurrency.lazy import cached_property
from autosparse.formats import FORMATS, Format
from autosparse.schedule.workload import Workload


class PartialConfig:
    """The workload and the knobs chosen so far, as a knob's `applies` and `fit` see them."""

    def __init__(self, workload: Workload, chosen: Mapping[str, Any]) -> None:
        self.workload, self.chosen, self.signature = workload, chosen, workload.signature
        self.formula, self.iteration = workload.op.formula, workload.signature.iteration

    @cached_property
    def format(self) -> Format:
        return FORMATS[self.chosen["format"]].of(self.chosen).within(self.workload.pattern.shape[1])
