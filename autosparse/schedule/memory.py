"""Formats that would take too much memory are ruled out from the features, before packing."""

from autosparse.errors import InputError
from autosparse.formats import FORMATS, Format
from autosparse.knobs import Config
from autosparse.schedule.workload import Workload

# A format may take this many bytes, or this many values for each entry, whichever is more.
_ALLOWED_BYTES, _ALLOWED_FILL = 128 << 20, 2.0


def fill_of(config: Config, workload: Workload) -> float:
    """Return the number of values that the config's format stores for each entry."""
    format = _format(config, workload)
    block = format.sampled_block
    return format.fill(
        workload.features_with(block) if block else workload.features, config.get("order", "natural")
    )


def fits_in_memory(config: Config, workload: Workload) -> bool:
    if not FORMATS[config.format].pads:
        return True
    return fill_of(config, workload) <= _ALLOWED_FILL or _packed_bytes(config, workload) <= _ALLOWED_BYTES


def require_memory(config: Config, workload: Workload) -> None:
    if not fits_in_memory(config, workload):
        raise InputError(
            f"format {config.format!r} would store {fill_of(config, workload):,.1f} values for each entry of "
            f"this matrix, about {_packed_bytes(config, workload) / 2**20:,.0f} MiB of memory: choose another"
        )


def _packed_bytes(config: Config, workload: Workload) -> float:
    step = _format(config, workload).steps[0]
    per_value = workload.dtype.itemsize + 4 * step.indices / step.values
    return fill_of(config, workload) * workload.pattern.nnz * per_value


def _format(config: Config, workload: Workload) -> Format:
    return FORMATS[config.format].of(config).within(workload.pattern.shape[1])
