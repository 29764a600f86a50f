"""Searches on recorded timings, which experiments/record.py makes. Nothing here measures."""

import json
from functools import cache
from pathlib import Path

import autosparse as asp
from autosparse.api.request import KernelRequest
from autosparse.backends.defaults import default_config
from autosparse.hardware.devices import Cpu
from autosparse.schedule.pin import Pin
from autosparse.search.study import Study

OPS = ("spmv", "spmm")


@cache
class Replay:
    def __init__(self, op):
        head, *lines = map(
            json.loads, (Path(__file__).parent / "recorded" / f"{op}.jsonl").read_text().splitlines()
        )
        self.ratios, self.space = {asp.Config(config): ratio for config, ratio in lines}, head["space"]
        call = {"width": head["width"], "dtype": None, "format": None, "params": {}}
        self.workload = KernelRequest.of(
            op, asp.load(head["matrix"]), target=Cpu(**head["cpu"]), threads=2, **call
        ).workload

    def share(self, config):
        """Of the best speed."""
        return min(self.ratios.values()) / self.ratios[config]

    def search(self, **options):
        """Yields each config that is tried after the default, with the study."""
        study = Study.resumed(self.workload, Pin(), None, space=self.space, **options)
        study.tell(default_config(self.workload), 1.0)
        while config := study.ask():
            study.tell(config, self.ratios[config])
            yield config, study

    def trials_to_reach(self, share, **options):
        return next(
            n for n, (config, _) in enumerate(self.search(**options), 1) if self.share(config) >= share
        )
