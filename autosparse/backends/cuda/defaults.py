"""GPU schedules that suit a workload's size, and the changes to them that are worth a trial."""

import math
from collections.abc import Iterator

from autosparse.backends.cuda.partial_config import WARP, CudaPartialConfig
from autosparse.formats import Format
from autosparse.knobs import Config, Value
from autosparse.matrix.integers import ceil_div, power_above, power_below
from autosparse.ops.iteration import INNER, SUMMED
from autosparse.schedule.workload import Workload

_RESIDENT_LANES = 1 << 18  # about what a data-centre GPU runs at once
_LEAST_STEPS = 32  # for each lane, below which cutting a row saves less than merging it costs
_L2_BYTES = 24 << 20  # of an operand, that stay in such a GPU's cache


def usual_schedule(partial_config: CudaPartialConfig, row_mean: float) -> dict[str, Value]:
    """Return a schedule whose lanes cover the features with the widest loads, and then share the entries."""
    formula, features_first = partial_config.formula, partial_config.signature.transposed
    features = min(power_above(partial_config.most_loads), WARP)
    vectors = min(4, ceil_div(partial_config.loads(INNER), features))
    if features_first:  # they lie far apart, so each lane takes several by itself
        features, vectors = 1, 8
    elif formula.summed and formula.per_entry:  # fewer lanes need fewer shuffles for a sum
        features = min(features, max(8, power_above(partial_config.loads(SUMMED) // 8)))
    heads = power_above(math.prod(partial_config.iteration.extents[:SUMMED]))
    steps_per_lane = 2 if features == 1 else 16
    entries = min(power_below(row_mean / steps_per_lane), max(1, WARP // features // heads))
    schedule: dict[str, Value] = {
        "feature_lanes": features,
        "entry_lanes": entries,
        "vectors": vectors,
        "unroll": 4 if row_mean >= 3 * entries else 2,
        "stage": features >= 8 and row_mean >= 16,
        "longest": _longest(partial_config, features * heads, entries),
    }
    if schedule["longest"] and features * entries < WARP:
        schedule["order"] = "length"
    return schedule


def _longest(partial_config: CudaPartialConfig, feature_lanes: int, entry_lanes: int) -> int:
    """Return where to cut rows, so that no piece outlasts the kernel's other work, nor a merge its pieces."""
    pattern = partial_config.workload.pattern
    if partial_config.formula.per_entry and not partial_config.formula.normalizes_rows:  # nothing is merged
        return _LEAST_STEPS * entry_lanes
    fair_share = pattern.nnz * feature_lanes // _RESIDENT_LANES
    steps = max(_LEAST_STEPS, fair_share, math.isqrt(pattern.longest_row) // entry_lanes)
    longest = min(power_above(steps * entry_lanes), 1 << 16)
    return longest if pattern.longest_row > 2 * longest else 0


def usual_format_knobs(format: type[Format], workload: Workload) -> dict[str, Value]:
    if format.is_sliced:
        return {"slice_height": 16, "entry_lanes": 1, "stage": False}
    return format.suggest(workload.features, lanes=1, vector_operand=workload.signature.vector_operand)


def variations(config: Config, workload: Workload) -> Iterator[dict[str, Value]]:
    if "warps" not in config:
        return
    features, entries = config["feature_lanes"], config["entry_lanes"]
    longest = config.get("longest", 0)
    yield {"order": "natural" if config.get("order") == "length" else "length"}
    yield {"stage": not config.get("stage")}
    yield {"unroll": 8}
    yield {"entry_lanes": min(2 * entries, WARP)}
    yield {"entry_lanes": max(entries // 2, 1)}
    yield {"feature_lanes": max(features // 2, 1), "vectors": min(2 * config["vectors"], 8)}
    yield {"longest": longest // 2 or 16 * entries}
    yield {"split": "entries", "longest": longest or _LEAST_STEPS * entries, "order": "natural"}
    operand_bytes = workload.pattern.shape[1] * workload.signature.iteration.size * workload.dtype.itemsize
    if operand_bytes > _L2_BYTES:
        partitions = min(power_above(ceil_div(operand_bytes, _L2_BYTES)), 16)
        yield {"partitions": partitions}
        yield {"partitions": partitions, "format": "sell", "order": "length", "longest": 256}
        yield {"order": "neighbours"}
