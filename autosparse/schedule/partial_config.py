"""A config in the making, on any target."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from autosparse.formats import FORMATS, Format
from autosparse.schedule.workload import Workload


class PartialConfig:
    def __init__(self, workload: Workload, chosen: Mapping[str, Any]) -> None:
        self.workload, self.chosen, self.signature = workload, chosen, workload.signature
        self.formula, self.iteration = workload.op.formula, workload.signature.iteration

    @cached_property
    def format(self) -> Format:
        return FORMATS[self.chosen["format"]].of(self.chosen).within(self.workload.pattern.shape[1])
