"""The GPU schedule's knobs."""

from __future__ import annotations

from dataclasses import replace

from autosparse.backends.cuda.partial_config import WARP, CudaPartialConfig
from autosparse.backends.knobs import FLAG, ORDER, SPLIT, UNROLL, power_above, power_below
from autosparse.knobs import Knob
from autosparse.ops import Operator
from autosparse.ops.formulas import PerEntry, Reduction, Scatter, Softmax
from autosparse.ops.iteration import INNER, SUMMED
from autosparse.ops.structural import Structural

_LANES = (1, 2, 4, 8, 16, WARP)
_REGISTERS = 64  # for a lane's totals, and as many for the loads that it has in flight


def _is_tuned(d: CudaPartialConfig) -> bool:
    return d.is_a(Reduction, PerEntry, Softmax)


def _load_bits(bits: int, d: CudaPartialConfig) -> int:
    widest = CudaPartialConfig(d.workload, {"load_bits": bits})
    return max(32, 8 * d.signature.dtype.itemsize * max(widest.width(SUMMED), widest.width(INNER)))


def _vectors(vectors: int, d: CudaPartialConfig) -> int:
    needed = -(-d.loads(INNER) // d.chosen["feature_lanes"])
    return max(1, min(vectors, needed, _REGISTERS // (d.height * d.width(INNER))))


def _unroll(unroll: int, d: CudaPartialConfig) -> int:
    summed = min(-(-d.loads(SUMMED) // d.chosen["feature_lanes"]), 8) * d.width(SUMMED)
    per_value = max(d.chosen["vectors"] * d.width(INNER), summed)
    values = d.format.steps[0].values if d.format.is_tiled else 1
    return min(unroll, 8, power_below(_REGISTERS / (values * per_value)))


def _longest(entries: int, d: CudaPartialConfig) -> int:
    return entries if entries < d.workload.pattern.longest_row else 0


def _order(order: str, d: CudaPartialConfig) -> str:
    return "natural" if order == "neighbours" and d.format.name != "csr" else order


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
        lambda d: _is_tuned(d) and d.chosen["feature_lanes"] > 1 and not d.format.is_tiled,
    ),
    Knob("partitions", range(1, 65), 1, _is_tuned, lambda n, d: max(1, min(n, d.workload.pattern.shape[1]))),
    Knob("longest", range(1 << 20), 0, _is_tuned, _longest),
    replace(ORDER, applies=_is_tuned, fit=_order),
    replace(SPLIT, applies=_is_tuned, fit=lambda split, d: "rows" if split == "work" else split),
    Knob("warps", (1, 2, 4, 8), 4, _is_tuned),
)


def formats_for(op: Operator) -> list[str]:
    if isinstance(op.formula, Structural | Scatter):
        return ["csr"]
    return ["csr", "sell", "ell", *["bsr"] * (not isinstance(op.formula, Softmax))]
