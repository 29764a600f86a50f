"""Configs that are good without measuring."""

from collections.abc import Iterator, Mapping
from typing import Any

from autosparse.backends import backend_for
from autosparse.backends.configs import complete, usable_formats
from autosparse.formats import FORMATS
from autosparse.knobs import Config
from autosparse.schedule.memory import fits_in_memory, require_memory
from autosparse.schedule.pin import Pin
from autosparse.schedule.workload import Workload


def default_config(workload: Workload) -> Config:
    """Return plain CSR with the usual schedule. It needs no features, and on a CPU no packing."""
    return backend_for(workload.device).default(workload)


def with_defaults(choices: Mapping[str, Any], workload: Workload, row_mean: float | None = None) -> Config:
    """Return these choices, with the other knobs as suits their format and the workload's size."""
    backend = backend_for(workload.device)
    partial_config = backend.partial_config(workload, complete(choices, workload))
    usual = backend.usual_schedule(partial_config, row_mean or workload.pattern.row_mean)
    return complete({**usual, **choices}, workload)


def sensible_configs(workload: Workload, pin: Pin) -> list[Config]:
    """Return one config for each format that the pin allows and that fits in memory."""
    backend, usable = backend_for(workload.device), usable_formats(workload)
    names = [name for name in pin.formats if name in usable] or pin.formats  # which are then refused
    configs = [
        with_defaults(
            {"format": name, **backend.usual_format_knobs(FORMATS[name], workload), **pin.knobs}, workload
        )
        for name in names
    ]
    if not (fitting := [config for config in configs if fits_in_memory(config, workload)]):
        require_memory(configs[0], workload)
    return fitting


def usual_config(workload: Workload, pin: Pin) -> Config:
    """Return the default or, if the pin rules that out, the sensible config of the pinned format."""
    default = default_config(workload)
    return default if pin.admits(default) else sensible_configs(workload, pin)[0]


def variations(config: Config, workload: Workload) -> Iterator[Config]:
    """Yield the config with each change that often pays on matrices with these features."""
    changes = backend_for(workload.device).variations(config, workload)
    return (complete({**config, **change}, workload) for change in changes)
