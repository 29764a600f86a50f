"""The GPU schedule's knobs."""

from __future__ import annotations

from dataclasses import replace

from autosparse.backends.cuda.layout import has_single_entries
from autosparse.backends.cuda.partial_config import WARP, CudaPartialConfig
from autosparse.backends.knobs import FLAG, ORDER, SPLIT, UNROLL
from autosparse.knobs import Knob
from autosparse.matrix.integers import ceil_div, power_above, power_below
from autosparse.ops.iteration import INNER, SUMMED

_LANES = (1, 2, 4, 8, 16, WARP)
_REGISTERS = 64  # for a lane's totals, and as many for the loads that it has in flight


def _is_tuned(d: CudaPartialConfig) -> bool:
    return d.formula.reduces_rows or d.formula.per_entry


def _can_cut(d: CudaPartialConfig) -> bool:
    """Only a row that is one run of steps can be cut or moved."""
    return _is_tuned(d) and len(d.format.steps) == 1


def _load_bits(bits: int, d: CudaPartialConfig) -> int:
    widest = CudaPartialConfig(d.workload, {"load_bits": bits})
    return max(32, 8 * d.signature.dtype.itemsize * max(widest.width(SUMMED), widest.width(INNER)))


def _vectors(vectors: int, d: CudaPartialConfig) -> int:
    needed = ceil_div(d.loads(INNER), d.chosen["feature_lanes"])
    return max(1, min(vectors, needed, _REGISTERS // (d.height * d.width(INNER))))


def _unroll(unroll: int, d: CudaPartialConfig) -> int:
    summed = min(ceil_div(d.loads(SUMMED), d.chosen["feature_lanes"]), 8) * d.width(SUMMED)
    per_value = max(d.chosen["vectors"] * d.width(INNER), summed)
    values = 1 if d.format.is_sliced else max(step.values for step in d.format.steps)
    return min(unroll, 8, power_below(_REGISTERS / (values * per_value)))


def _longest(entries: int, d: CudaPartialConfig) -> int:
    return entries if entries < d.workload.pattern.longest_row else 0


def _order(order: str, d: CudaPartialConfig) -> str:
    return "natural" if order == "neighbours" and not d.format.is_plain else order


# Each knob may depend on those before it. docs/cuda.md says what they do.
KNOBS = (
    Knob("load_bits", (32, 64, 128), 128, _is_tuned, _load_bits),
    Knob("feature_lanes", _LANES, WARP, _is_tuned, lambda n, d: min(n, power_above(d.most_loads))),
    Knob("entry_lanes", _LANES, 1, _is_tuned, lambda n, d: min(n, WARP // d.chosen["feature_lanes"])),
    Knob("vectors", range(1, 9), 1, _is_tuned, _vectors),
    replace(UNROLL, applies=_is_tuned, fit=_unroll),
    Knob(
        "stage",
        FLAG,
        False,
        lambda d: _is_tuned(d) and d.chosen["feature_lanes"] > 1 and has_single_entries(d.format),
    ),
    Knob("partitions", range(1, 65), 1, _can_cut, lambda n, d: max(1, min(n, d.workload.pattern.shape[1]))),
    Knob("longest", range(1 << 20), 0, _can_cut, _longest),
    replace(ORDER, applies=_can_cut, fit=_order),
    replace(SPLIT, applies=_is_tuned, fit=lambda split, d: "rows" if split == "work" else split),
    Knob("warps", (1, 2, 4, 8), 4, _is_tuned),
)
