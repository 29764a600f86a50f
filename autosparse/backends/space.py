"""The configs that a search may try, as a TOML file chooses them."""

from __future__ import annotations

import os
import random
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from autosparse.backends import backend_for
from autosparse.backends.configs import configure, knob_named
from autosparse.backends.defaults import default_config, usual_config, with_defaults
from autosparse.errors import InputError, InputTypeError
from autosparse.formats import format_named
from autosparse.knobs import Config, Knob, Value
from autosparse.ops import registry
from autosparse.schedule.memory import fill_of, fits_in_memory
from autosparse.schedule.pin import Pin
from autosparse.schedule.workload import Workload

Point = dict[str, Value]  # one of the listed values for every knob in the file, whether it applies or not

# Padding in SpMV rides in lanes that would be idle. In SpMM it is work, and from memory it is traffic.
_MAX_FILL_SPMV, _MAX_FILL_SPMM, _MAX_FILL_FROM_MEMORY = 8, 4, 1.5
_REMEMBERED = 16


class Space:
    """The configs that a search may try for one workload, and the moves between them."""

    def __init__(self, workload: Workload, pin: Pin, space: registry.Space = None) -> None:
        self._workload, self.pin = workload, pin
        self._backend = backend_for(workload.device)
        if space is None:
            space = self._backend.own_space(workload.op)
        formats, knobs = _read(_shipped_space(workload) if space is None else space)
        if pin.name:
            formats = [name for name in formats if name in pin.formats] or list(pin.formats)
        if space is None:  # a pinned format that no shipped space lists is tried with all its knobs' values
            knobs = {k.name: list(k.values) for name in formats for k in format_named(name).knobs} | knobs
            for name in formats:
                for knob, value in format_named(name).own_values(workload.features).items():
                    knobs[knob] = sorted({*knobs[knob], value})
        self.values: dict[str, list[Value]] = {
            "format": formats,
            **knobs,
            **{k: [v] for k, v in pin.knobs.items()},
        }
        self._knob_defaults = {name: _knob(name, formats).default for name in self.values if name != "format"}
        self._unlisted = {name: value for name, value in default_config(workload).items() if name != "order"}
        self._known = LRUCache[Config, dict[Config, str]](_REMEMBERED)  # the latest configs' neighbours

    def configure(self, ask: Callable[[str, list[Any]], Any]) -> Config:
        """Ask for one of the formats, and then for one of the values of each knob that applies."""
        format = format_named(ask("format", self.values["format"]))
        unlisted = {"order": format.orders[0], **self._unlisted}

        def choose(knob: Knob) -> Value:
            listed = self.values.get(knob.name)
            return ask(knob.name, listed) if listed else unlisted.get(knob.name, knob.default)

        return configure(self._workload, format.name, choose)

    def suggested_configs(self) -> list[Config]:
        """Return a config for each of the back end's suggestions that this space allows."""
        workload, configs = self._workload, []
        for change in self._backend.suggestions(workload):
            if change.get("format") in self.values["format"]:
                knobs = self._backend.usual_format_knobs(format_named(str(change["format"])), workload)
                configs.append(with_defaults(knobs | change, workload))
            elif all(value in self.values.get(name, ()) for name, value in change.items()):
                configs.append(usual_config(workload, self.pin).replace(**change))
        return configs

    def config_at(self, point: Point) -> Config:
        return self.configure(lambda name, _: point[name])

    def nearest(self, config: Mapping[str, Any]) -> Config:
        return self.config_at(self.point_near(config))

    def neighbours(self, config: Config, fixed: Collection[str] = ()) -> Iterator[Config]:
        """Yield the configs that change one knob: to any word, to a nearby number, or from or to zero."""
        return (near for near, name in self._changes(config).items() if name not in fixed and near != config)

    def point_near(self, config: Mapping[str, Any]) -> Point:
        wanted = {"format": "csr", **self._knob_defaults, **config}
        return {name: _nearest(wanted[name], values) for name, values in self.values.items()}

    def random_point(self, rng: random.Random) -> Point:
        return {name: rng.choice(values) for name, values in self.values.items()}

    def is_promising(self, config: Config) -> bool:
        """Return whether it fits in memory and, unless its format is pinned, is not mostly padding."""
        workload = self._workload
        if not fits_in_memory(config, workload) or not self._backend.is_worth_timing(config, workload):
            return False
        if self.pin.name or len(self.values["format"]) == 1:
            return True
        if workload.pattern.nnz * (4 + workload.dtype.itemsize) > workload.device.last_cache_bytes:
            return fill_of(config, workload) <= _MAX_FILL_FROM_MEMORY
        max_fill = _MAX_FILL_SPMV if workload.signature.vector_operand else _MAX_FILL_SPMM
        return fill_of(config, workload) <= max_fill

    def _changes(self, config: Config) -> dict[Config, str]:
        """Return each neighbour with the name of the knob that it changes."""
        if (found := self._known.get(config)) is None:
            point, found = self.point_near(config), {}
            for name in (name for name in config if name in point and name != "format"):
                values, at = self.values[name], self.values[name].index(point[name])
                close = [value for n, value in enumerate(values) if abs(n - at) <= 2 or not value]
                found |= {
                    self.config_at(point | {name: value}): name
                    for value in (close if point[name] else values)
                }
            self._known[config] = found
        return found


def _nearest(wanted: Any, values: list[Any]) -> Value:
    """Return the least value that is not below the wanted one, since fitting only lowers a value."""
    if wanted in values:
        return wanted
    if isinstance(wanted, str):
        return values[0]
    return min((value for value in values if value >= wanted), default=max(values))


def _knob(name: str, formats: list[str]) -> Knob:
    owners = (format for format in formats if any(knob.name == name for knob in format_named(format).knobs))
    return knob_named(name, next(owners, "csr"))


def _shipped_space(workload: Workload) -> Path:
    op, folder = workload.op, backend_for(workload.device).spaces
    own = folder / f"{'spmv' if workload.signature.vector_operand else op.name}.toml"
    return own if own.exists() else folder / f"{op.formula.space}.toml"


def _read(space: Any) -> tuple[list[Any], dict[str, list[Value]]]:
    if not isinstance(space, str | os.PathLike | dict):
        raise InputTypeError(f"space must be the path of a TOML file, or a dict; got {type(space).__name__}")
    file = "space" if isinstance(space, dict) else space
    try:
        content = (
            space if isinstance(space, dict) else tomllib.loads(Path(space).read_text(encoding="utf-8-sig"))
        )
        if unknown := sorted(content.keys() - {"formats", "knobs"}):
            raise InputError(f"unknown key {unknown[0]!r}: a space has 'formats' and a [knobs] table")
        if not isinstance(table := content.get("knobs", {}), dict):
            raise InputError("knobs must be a table")
        formats = [format_named(name).name for name in _listed("formats", content.get("formats"))]
        knobs = {
            name: [_knob(name, formats).checked(v) for v in _listed(name, table[name])] for name in table
        }
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{file}: {error}") from None
    return formats, {name: list(dict.fromkeys(values)) for name, values in knobs.items()}


def _listed(name: str, values: object) -> list[Any]:
    if not isinstance(values, list) or not values:
        raise InputError(f"{name} must be a list of at least one value, got {values!r}")
    return values
