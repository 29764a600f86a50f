"""Configs that are good without measuring."""

import functools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from autosparse.backends.configs import complete, schedules_for
from autosparse.backends.cpu.defaults import ROW_MEANS, size_class
from autosparse.knobs import Config
from autosparse.schedule.memory import fits_in_memory, require_memory
from autosparse.schedule.pin import Pin
from autosparse.schedule.workload import Workload


def default_config(workload: Workload) -> Config:
    """Plain CSR. It needs no features, and on a CPU no packing, and few matrices need one of their own."""
    if workload.on_gpu:
        return with_defaults({}, workload)
    known, size = _known_defaults(workload.signature, workload.device, workload.threads), size_class(workload)
    return known.get(size) or known.setdefault(size, with_defaults({}, workload))


@functools.lru_cache(maxsize=256)
def _known_defaults(*job: Hashable) -> dict[Hashable, Config]:
    return {}


def every_default(workload: Workload) -> list[Config]:
    """The CPU's defaults for other matrices, whose rows are shorter or longer."""
    return [with_defaults({}, workload, row_mean) for row_mean in ROW_MEANS]


def with_defaults(choices: Mapping[str, Any], workload: Workload, row_mean: float | None = None) -> Config:
    """These choices, with the rest as suits their format and the workload's size."""
    schedules = schedules_for(workload)
    partial_config = schedules.CpuPartialConfig(workload, complete(choices, workload))
    return complete(
        {**schedules.usual(partial_config, row_mean or workload.pattern.row_mean), **choices}, workload
    )


def sensible_configs(workload: Workload, pin: Pin) -> list[Config]:
    """One config for each format that the pin allows and that fits in memory."""
    schedules = schedules_for(workload)
    usable = schedules.formats_for(workload.op)
    names = [name for name in usable if name in pin.formats] or pin.formats  # which are then refused
    configs = [
        with_defaults({"format": name, **schedules.format_knobs(name, workload), **pin.knobs}, workload)
        for name in names
    ]
    if not (fitting := [config for config in configs if fits_in_memory(config, workload)]):
        require_memory(configs[0], workload)
    return fitting


def usual_config(workload: Workload, pin: Pin) -> Config:
    """The default or, if the pin rules that out, its like in the pinned format."""
    return default if pin.admits(default := default_config(workload)) else sensible_configs(workload, pin)[0]


def variations(config: Config, workload: Workload) -> Iterator[Config]:
    """Changes to a config that often pay, where the features give them a chance."""
    changes = schedules_for(workload).changes(config, workload)
    return (complete({**config, **change}, workload) for change in changes)
