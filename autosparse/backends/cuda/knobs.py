"""The GPU schedule's knobs."""

from __future__ import annotations

from dataclasses import replace

from autosparse.backends.cuda.layout import has_single_entries
from autosparse.backends.cuda.partial_config import WARP, CudaPartialConfig
from autosparse.backends.knobs import FLAG, ORDER, UNROLL
from autosparse.formats.orders import REORDERINGS
from autosparse.knobs import Knob
from autosparse.matrix.integers import ceil_div, power_above, power_below
from autosparse.ops.iteration import INNER, SUMMED

_LANES = (1, 2, 4, 8, 16, WARP)
_SHARED_BYTES = 48 << 10  # that a block can declare
_STAGED_PER_LANE = 6  # entries at most, each a column, a number and a value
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
    return min(unroll, 8, power_below(_REGISTERS / (partial.step_values * per_value)))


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


def _warps(warps: int, partial: CudaPartialConfig) -> int:
    """Keep a block within the shared memory in which its lanes merge and stage."""
    itemsize, chosen = partial.signature.precision.accumulator.itemsize, partial.chosen
    walks = 2 if partial.formula.normalizes_rows and partial.formula.per_entry else 1  # to sum, and to store
    lane_bytes = walks * _STAGED_PER_LANE * (8 + itemsize) if chosen.get("stage") else 0
    if partial.merges_in_block:
        lane_bytes += 4 + partial.accumulator_count * itemsize / chosen["entry_lanes"]
    return min(warps, power_below(_SHARED_BYTES / WARP / max(lane_bytes, 1)))


def _has_choice_of_merge(partial: CudaPartialConfig) -> bool:
    """Return whether some row has more pieces than a block has room for."""
    room = partial.chosen.get("longest", 0) * partial.items_per_block
    return partial.merges_in_block and partial.workload.pattern.longest_row > room


def _has_tiles(partial: CudaPartialConfig) -> bool:
    return _is_tuned(partial) and partial.chosen["feature_lanes"] * partial.chosen["vectors"] < partial.loads(
        INNER
    )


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
    Knob("warps", (1, 2, 4, 8, 16), 4, _is_tuned, _warps),
    Knob("merge", ("block", "launch"), "launch", _has_choice_of_merge),
    Knob("tile_major", FLAG, False, _has_tiles),
)
