"""GPU schedules that suit a workload's size, and the changes to them that are worth a trial.

The rules are fitted to timings on an H100.
"""

import math
from collections.abc import Iterator
from typing import Any

from autosparse.backends.cuda.partial_config import WARP, CudaPartialConfig
from autosparse.formats import Format
from autosparse.knobs import Config, Value
from autosparse.matrix.integers import ceil_div, power_above, power_below
from autosparse.ops.iteration import INNER, SUMMED
from autosparse.schedule.workload import Workload

_RESIDENT_LANES = 1 << 18  # about what a data-centre GPU runs at once
_L2_BYTES = 24 << 20  # of an operand, that stay in such a GPU's cache
_LONG_ROW = 16  # entries, from which staging and deep unrolling pay
_MOST_STEPS = 256  # of a lane in one piece
_TALLEST_BLOCK = 6  # rows that are worth their accumulators
_LAUNCH_STEPS = 32  # that a lane takes in the time of a second launch


def usual_schedule(partial_config: CudaPartialConfig, row_mean: float) -> dict[str, Value]:
    """Return a schedule whose lanes cover the features, and whose pieces are a fair share of the work."""
    schedule = _lanes(partial_config, row_mean / partial_config.step_columns)
    steps = _steps_in_piece(partial_config.with_knobs(schedule))
    longest_row = partial_config.workload.pattern.longest_row // partial_config.step_columns
    if longest_row <= steps * schedule["entry_lanes"]:
        return schedule
    schedule["longest"] = steps * schedule["entry_lanes"]
    if not partial_config.merges_pieces:
        return schedule
    schedule["warps"] = 16  # so that one block can merge many pieces
    if partial_config.most_loads > 1:  # a block stays until its longest piece is done
        schedule["order"] = "length"
    steps_in_one_block = (
        longest_row / partial_config.with_knobs(schedule).items_per_block / schedule["entry_lanes"]
    )
    schedule["merge"] = "block" if steps_in_one_block <= 1.5 * steps + _LAUNCH_STEPS else "launch"
    return schedule


def _lanes(partial_config: CudaPartialConfig, row_steps: float) -> dict[str, Any]:
    """Return how a group's lanes share the features and the steps of a row."""
    formula, is_long = partial_config.formula, row_steps >= _LONG_ROW
    features = min(power_above(partial_config.most_loads), WARP)
    vectors = min(4, ceil_div(partial_config.loads(INNER), features))
    if partial_config.signature.transposed:  # they lie far apart, so each lane takes several by itself
        features, vectors = 1, 8
    elif formula.summed and formula.per_entry:  # fewer lanes need fewer shuffles for a sum
        features = min(WARP, max(min(features, 4), power_above(partial_config.loads(SUMMED) // 2)))
    room = max(1, WARP // features // power_above(partial_config.heads))
    stage = False
    if features == 1:
        entries, unroll = min(power_below(row_steps / 1.5), room), 4 if row_steps > 2 * WARP else 2
    elif not is_long:
        entries, unroll = 1, 2
    elif not partial_config.merges_pieces:
        entries, unroll = 1, 4
    else:
        entries, stage = min(power_below(row_steps / _LONG_ROW), room), features >= 8
        unroll = 8 if entries == 1 else 4
    return {
        "feature_lanes": features,
        "entry_lanes": entries,
        "vectors": vectors,
        "unroll": unroll,
        "stage": stage,
    }


def _steps_in_piece(partial_config: CudaPartialConfig) -> int:
    """Return the steps for each lane of a piece: its share, if all of the GPU's lanes had equal work."""
    if not partial_config.merges_pieces:  # short pieces then cost little
        return 8
    chosen, steps = partial_config.chosen, partial_config.workload.pattern.nnz / partial_config.step_values
    share = steps * chosen["feature_lanes"] * partial_config.heads / _RESIDENT_LANES
    return min(max(power_below(share * math.sqrt(2)), 2 * chosen["unroll"]), _MOST_STEPS)


def usual_format_knobs(format: type[Format], workload: Workload) -> dict[str, Value]:
    if format.is_sliced:
        return {
            "slice_height": 16,
            "entry_lanes": 2 if workload.signature.vector_operand else 1,
            "stage": False,
        }
    return format.suggest(workload.features, lanes=1, vector_operand=workload.signature.vector_operand)


def variations(config: Config, workload: Workload) -> Iterator[dict[str, Value]]:
    if "warps" not in config:
        return
    features, entries, unroll = config["feature_lanes"], config["entry_lanes"], config["unroll"]
    longest = config.get("longest", 0)
    yield {"longest": 2 * longest}
    yield {"longest": longest // 2}
    yield {"order": "natural" if config.get("order") == "length" else "length"}
    yield {"warps": 8}
    if 0 < workload.pattern.longest_row < 8 * longest:
        yield {"longest": 0, "warps": 8}
    if "merge" in config:
        yield {"merge": "block" if config["merge"] == "launch" else "launch"}
    yield {"unroll": 4 if unroll != 4 else 2, "stage": False}
    if features > 1:
        yield {"feature_lanes": features // 2, "vectors": min(2 * config["vectors"], 8), "warps": 8}
        yield {"feature_lanes": features // 2, "warps": 16}
        yield {"stage": not config.get("stage"), "unroll": 8}
    yield {"entry_lanes": min(2 * entries, WARP)}
    yield {"entry_lanes": max(entries // 2, 1)}
    operand_bytes = workload.pattern.shape[1] * workload.signature.iteration.size * workload.dtype.itemsize
    if operand_bytes > _L2_BYTES:
        yield {"order": "neighbours"}
        yield {"partitions": min(power_above(ceil_div(operand_bytes, _L2_BYTES)), 16)}


def suggestions(workload: Workload) -> list[dict[str, Value]]:
    """Return the matrix's own blocks, if it has any: whole up to a size, and as columns."""
    rows, cols = (side if side <= _TALLEST_BLOCK else 4 for side in workload.features.own_block)
    shapes = dict.fromkeys([(rows, min(cols, 4)), (rows, 1)]) if rows > 1 else {}
    return [{"format": "bsr", "block_rows": rows, "block_cols": cols} for rows, cols in shapes]
