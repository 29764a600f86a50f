"""How any choice of knob values becomes a config that can run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from autosparse.backends import backend_for
from autosparse.backends.cpu import knobs as cpu
from autosparse.backends.cuda import knobs as cuda
from autosparse.errors import InputError
from autosparse.formats import FORMATS, format_named
from autosparse.knobs import Config, Knob, Value
from autosparse.schedule.workload import Workload

# The knobs of every format and back end, since one log holds the configs of all.
KNOBS = {
    knob.name: knob
    for knobs in (*(format.knobs for format in FORMATS.values()), cpu.KNOBS, cuda.KNOBS)
    for knob in knobs
}


def knob_named(name: str, format: str = "csr") -> Knob:
    """Return the knob of this name, preferring the format's own, since formats may share a name."""
    own = {knob.name: knob for knob in format_named(format).knobs}
    if name not in own and name not in KNOBS:
        raise InputError(f"unknown knob {name!r}: choose from {', '.join(KNOBS)}")
    return own.get(name) or KNOBS[name]


def checked(choices: Mapping[str, Any]) -> Config:
    """Return the choices as a config, refusing unknown knobs and illegal values from a user or a log."""
    format = format_named(choices.get("format", "csr")).name
    values = {name: knob_named(name, format).checked(v) for name, v in choices.items() if name != "format"}
    return Config(values, format=format)


def usable_formats(workload: Workload) -> list[str]:
    backend, formula = backend_for(workload.device), workload.op.formula
    return [name for name, format in FORMATS.items() if backend.supports(format.usual(), formula)]


def configure(workload: Workload, format: str, choose: Callable[[Knob], Value]) -> Config:
    """Build a config by asking `choose` for each knob that applies, and fitting its value to the workload."""
    backend = backend_for(workload.device)
    chosen: dict[str, Value] = {"format": format}
    partial_config = backend.partial_config(workload, chosen)

    def settle(knob: Knob) -> None:
        if knob.applies(partial_config):
            chosen[knob.name] = knob.fit(choose(knob), partial_config)

    for knob in format_named(format).knobs:
        settle(knob)
    if not backend.supports(partial_config.format, workload.op.formula):
        usable = ", ".join(name for name in usable_formats(workload) if name != format)
        raise InputError(
            f"format must be one of {usable} for {workload.op.label} on {backend.label}, got {format!r}"
        )
    for knob in backend.knobs:
        settle(knob)
    return Config(chosen)


def complete(choices: Mapping[str, Any], workload: Workload) -> Config:
    """Return the config nearest to these choices, with each knob's default where they leave it out."""
    format = format_named(choices.get("format", "csr"))
    given = {"order": format.orders[0], **choices}
    return configure(workload, format.name, lambda knob: given.get(knob.name, knob.default))
