"""The GPU schedule's knobs."""

from __future__ import annotations

from dataclasses import replace

from autosparse.backends.cuda.layout import has_single_entries
from autosparse.backends.cuda.partial_config import WARP, CudaPartialConfig
from autosparse.backends.knobs import FLAG, ORDER, SPLIT, UNROLL
from autosparse.formats.orders import REORDERINGS
from autosparse.knobs import Knob
from autosparse.matrix.integers import ceil_div, power_above, power_below
from autosparse.ops.iteration import INNER, SUMMED

_LANES = (1, 2, 4, 8, 16, WARP)
_REGISTERS = 64  # for a lane's accumulators, and as many for the loads that it has in flight


def _is_tuned(partial: CudaPartialConfig) -> bool:
    return partial.formula.reduces_rows or partial.formula.per_entry


def _can_stage(partial: CudaPartialConfig) -> bool:
    return _is_tuned(partial) and partial.chosen["feature_lanes"] > 1 and has_single_entries(partial.format)


def _can_cut(partial: CudaPartialConfig) -> bool:
    """Return whether rows can be cut or moved, which needs a format with one stream."""
    return _is_tuned(partial) and len(partial.format.steps) == 1


def _load_bits(bits: int, partial: CudaPartialConfig) -> int:
    widest = CudaPartialConfig(partial.workload, {"load_bits": bits})
    return max(32, 8 * partial.signature.dtype.itemsize * max(widest.width(SUMMED), widest.width(INNER)))


def _vectors(vectors: int, partial: CudaPartialConfig) -> int:
    needed = ceil_div(partial.loads(INNER), partial.chosen["feature_lanes"])
    return max(1, min(vectors, needed, _REGISTERS // (partial.height * partial.width(INNER))))


def _unroll(unroll: int, partial: CudaPartialConfig) -> int:
    summed = min(ceil_div(partial.loads(SUMMED), partial.chosen["feature_lanes"]), 8) * partial.width(SUMMED)
    per_value = max(partial.chosen["vectors"] * partial.width(INNER), summed)
    values = 1 if partial.format.is_sliced else max(step.values for step in partial.format.steps)
    return min(unroll, 8, power_below(_REGISTERS / (values * per_value)))


def _longest(entries: int, partial: CudaPartialConfig) -> int:
    return entries if entries < partial.workload.pattern.longest_row else 0


def _order(order: str, partial: CudaPartialConfig) -> str:
    return "natural" if order in REORDERINGS and not partial.format.is_plain else order


def _feature_lanes(lanes: int, partial: CudaPartialConfig) -> int:
    return min(lanes, power_above(partial.most_loads))


def _entry_lanes(lanes: int, partial: CudaPartialConfig) -> int:
    return min(lanes, WARP // partial.chosen["feature_lanes"])


def _partitions(partitions: int, partial: CudaPartialConfig) -> int:
    return max(1, min(partitions, partial.workload.pattern.shape[1]))


def _split(split: str, partial: CudaPartialConfig) -> str:
    return "rows" if split == "work" else split


# Each knob may depend on those before it. docs/cuda.md says what they do.
KNOBS = (
    Knob("load_bits", (32, 64, 128), 128, _is_tuned, _load_bits),
    Knob("feature_lanes", _LANES, WARP, _is_tuned, _feature_lanes),
    Knob("entry_lanes", _LANES, 1, _is_tuned, _entry_lanes),
    Knob("vectors", range(1, 9), 1, _is_tuned, _vectors),
    replace(UNROLL, applies=_is_tuned, fit=_unroll),
    Knob("stage", FLAG, False, _can_stage),
    Knob("partitions", range(1, 65), 1, _can_cut, _partitions),
    Knob("longest", range(1 << 20), 0, _can_cut, _longest),
    replace(ORDER, applies=_can_cut, fit=_order),
    replace(SPLIT, applies=_is_tuned, fit=_split),
    Knob("warps", (1, 2, 4, 8), 4, _is_tuned),
)
