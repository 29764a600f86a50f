"""Configs that are good without measuring, and those that are ruled out without packing."""

import functools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from autosparse.device import Cpu
from autosparse.dtypes import arithmetic_dtype
from autosparse.errors import InputError
from autosparse.formats import FORMATS
from autosparse.knobs import Config, Value
from autosparse.ops.formulas import Scatter, Shape
from autosparse.ops.structural import Structural
from autosparse.schedule.draft import Draft
from autosparse.schedule.knobs import complete, formats_for
from autosparse.schedule.pin import Pin
from autosparse.signature import Signature
from autosparse.workload import Workload

_WORK_PER_THREAD = 6000  # vector operations: about what it costs to bring in another thread
_SHORT_ROW, _LONG_ROW = 5, 48  # steps
_ACCUMULATORS = 8  # vectors in a tile: enough for two FMA units of four cycles

# A format may take the larger of these: so many bytes, or so many values for each entry.
_ALLOWED_BYTES, _ALLOWED_FILL = 128 << 20, 2.0


def default_config(workload: Workload) -> Config:
    """Plain CSR. It needs no features and no packing, and few matrices need one of their own."""
    row_mean = _row_mean(workload)
    sizes = (*_default_threads(workload).values(), row_mean < _SHORT_ROW, row_mean < _LONG_ROW)
    known = _known_defaults(workload.signature, workload.device, workload.threads)
    return known.get(sizes) or known.setdefault(sizes, with_defaults({}, workload))


@functools.lru_cache(maxsize=256)
def _known_defaults(*job: Hashable) -> dict[Hashable, Config]:
    return {}


def every_default(workload: Workload) -> list[Config]:
    """The defaults that other matrices would get, whose rows are shorter or longer."""
    return [with_defaults({}, workload, row_mean) for row_mean in (1, _SHORT_ROW, _LONG_ROW)]


def with_defaults(choices: Mapping[str, Any], workload: Workload, row_mean: float | None = None) -> Config:
    """These choices, with the rest as suits their format and the workload's size."""
    draft = Draft(workload, complete(choices, workload))
    schedule, row_mean = _default_threads(workload), row_mean or _row_mean(workload)
    if draft.vector_operand:
        schedule["unroll"] = _spmv_unroll(draft, row_mean)
    elif draft.has_tiles:
        vectors = -(-draft.span // draft.lanes)
        room = (workload.device.registers - 2) // draft.format.height  # two are for the operands
        tile = vectors if vectors <= room else min(_ACCUMULATORS, 1 << max(room, 1).bit_length() - 1)
        unroll = 4 if tile <= 2 and row_mean >= _SHORT_ROW else 1  # a narrow tile needs more sums
        schedule |= {"tile": tile * draft.lanes, "unroll": unroll}
    if draft.formula.summed:
        schedule["unroll"] = 4
    return complete({**schedule, **choices}, workload)


def _row_mean(workload: Workload) -> float:
    return workload.pattern.nnz / max(workload.pattern.shape[0], 1)


def default_threads(
    signature: Signature, device: Cpu, shape: Shape, nnz: int, allowed: int
) -> tuple[int, int]:
    """The threads that a matrix of this size repays, and the chunks for each."""
    (rows, cols), lanes = shape, device.vector_bits // 8 // arithmetic_dtype(signature.dtype).itemsize
    work = (nnz + 2 * rows) * -(-signature.frame.size // lanes)
    if isinstance(signature.op.formula, Scatter):
        work += rows * cols // lanes
    threads = max(1, work // _WORK_PER_THREAD)
    return min(threads, allowed), 4 if threads > 16 else 1


def _default_threads(w: Workload) -> dict[str, Value]:
    threads, chunks = default_threads(w.signature, w.device, w.pattern.shape, w.pattern.nnz, w.threads)
    return {"threads": threads, "chunks": chunks}


def _spmv_unroll(draft: Draft, row_mean: float) -> int:
    values = draft.format.steps[0].values
    steps = row_mean * draft.format.height / values
    if steps < _SHORT_ROW:
        return 1
    if values == 1:  # a row fills the vectors, and the wider they are, the more of it is left over
        return 8 if steps >= _LONG_ROW else 4
    return 1 << max(16 // values, 1).bit_length() - 1


def sensible_configs(workload: Workload, pin: Pin) -> list[Config]:
    """One config for each format that the pin allows and that fits in memory."""
    draft = Draft(workload, {"vector_bits": workload.device.vector_bits})
    configs = []
    for name in pin.formats if pin.name else formats_for(workload.op):
        knobs = FORMATS[name].suggest(
            workload.features, lanes=draft.lanes, vector_operand=draft.vector_operand
        )
        configs.append(with_defaults({"format": name, "index_bits": 16, **knobs, **pin.knobs}, workload))
    if not (fitting := [config for config in configs if fits_in_memory(config, workload)]):
        require_memory(configs[0], workload)
    return fitting


def variations(config: Config, workload: Workload) -> Iterator[Config]:
    """Changes to a config that often pay, where the features give them a chance."""
    features, device, draft = workload.features, workload.device, Draft(workload, config)
    row_bytes = max(draft.frame.size, 1) * draft.itemsize
    changes: list[dict[str, Value]] = [{"order": "length"}, {"chunks": 2 * config["chunks"]}]
    if draft.vector_operand:
        changes.append({"unroll": 2 * config["unroll"]})
        changes.append({"format": "bsr", "block_rows": 4, "block_cols": 1, "unroll": 2})  # for short rows
    elif features.row_overlap > 0.3 and not draft.is_a(Structural):
        changes.append({"format": "grouped", "group_rows": 2, "tile": 6 * draft.lanes, "order": "natural"})
    if draft.formula.summed:
        changes.append({"unroll": 8 if config["unroll"] < 8 else 4})
    if features.cols * row_bytes > device.l2 * 1024:
        changes.append({"prefetch": max(4, min(16, 4096 // row_bytes))})
    for kib in (device.l1 * 3 // 4, device.l2 // 2):
        columns = kib * 1024 / (config.get("tile", draft.band) * draft.itemsize)
        if columns * features.density >= 3 or (kib > device.l1 and features.row_mean >= 30):
            changes.append(
                {"panel_kib": kib, "tile_tasks": True, "pack": True, "index_bits": 16, "chunks": 2}
            )
            changes.append({"panel_kib": kib, "index_bits": 16, "chunks": 2})
    if features.rows * row_bytes >= device.l3 * 1024 // 4:
        changes.append({"stream": True})
    if features.row_max * 4 * workload.threads > features.nnz:
        changes.append({"split": "entries"})
    if not draft.vector_operand and features.cols * row_bytes > device.l3 * 1024 // 2:
        changes.append({"order": "neighbours"})
    return (complete({**config, **change}, workload) for change in changes)


def fill_of(config: Config, workload: Workload) -> float:
    return Draft(workload, config).format.fill(workload.features, config.get("order", "natural"))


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
    step = Draft(workload, config).format.steps[0]
    per_value = workload.dtype.itemsize + 4 * step.indices / step.values
    return fill_of(config, workload) * workload.pattern.nnz * per_value
