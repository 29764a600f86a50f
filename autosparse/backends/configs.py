"""How any choice of knob values becomes a config that can run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from autosparse.backends import cpu, cuda
from autosparse.errors import InputError
from autosparse.formats import FORMATS, format_named
from autosparse.knobs import Config, Knob, Value
from autosparse.schedule.workload import Workload

KNOBS = {
    knob.name: knob
    for knobs in (*(f.knobs for f in FORMATS.values()), cpu.KNOBS, cuda.KNOBS)
    for knob in knobs
}


def schedules_for(workload: Workload) -> ModuleType:
    return cuda if workload.on_gpu else cpu


def knob_named(name: str) -> Knob:
    if name not in KNOBS:
        raise InputError(f"unknown knob {name!r}: choose from {', '.join(KNOBS)}")
    return KNOBS[name]


def checked(choices: Mapping[str, Any]) -> Config:
    """Refuse unknown knobs and illegal values, which may come from a user or a log."""
    values = {name: knob_named(name).checked(value) for name, value in choices.items() if name != "format"}
    return Config(values, format=format_named(choices.get("format", "csr")).name)


def configure(workload: Workload, format: str, choose: Callable[[Knob], Value]) -> Config:
    """Ask for a value of each knob that applies, in turn, and fit it."""
    schedules = schedules_for(workload)
    if format not in (usable := schedules.formats_for(workload.op)):
        where = f"{workload.op.name}{' on a GPU' * workload.on_gpu}"
        raise InputError(f"format must be one of {', '.join(usable)} for {where}, got {format!r}")
    chosen: dict[str, Value] = {"format": format}
    partial_config = schedules.CpuPartialConfig(workload, chosen)
    for knob in (*format_named(format).knobs, *schedules.KNOBS):
        if knob.applies(partial_config):
            chosen[knob.name] = knob.fit(choose(knob), partial_config)
    return Config(chosen)


def complete(choices: Mapping[str, Any], workload: Workload) -> Config:
    """The config nearest to these choices, with each knob's default where they leave it out."""
    format = format_named(choices.get("format", "csr"))
    given = {"order": format.orders[0], **choices}
    return configure(workload, format.name, lambda knob: given.get(knob.name, knob.default))
