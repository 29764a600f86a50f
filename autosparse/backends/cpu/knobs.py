"""The CPU schedule's knobs."""

from __future__ import annotations

from dataclasses import replace

from autosparse.backends.cpu.partial_config import CpuPartialConfig
from autosparse.backends.knobs import FLAG, ORDER, SPLIT, UNROLL
from autosparse.hardware.devices import MAX_THREADS
from autosparse.knobs import Knob
from autosparse.matrix.integers import ceil_div, power_below
from autosparse.ops.iteration import INNER, SUMMED

_MAX_PACKED_BYTES = 4 << 20  # of each thread's copy of the dense operand


def _vector_bits(bits: int, d: CpuPartialConfig) -> int:
    bits = min(bits, d.workload.cpu.vector_bits)
    if d.vector_operand:
        return bits
    row_bits = 1 << (8 * d.itemsize * d.iteration.extents[INNER] - 1).bit_length()
    return max(128, min(bits, row_bits) if d.formula.combines else bits)


def _tile(tile: int, d: CpuPartialConfig) -> int:
    height = d.format.height if d.formula.combines else 1
    return min(min(ceil_div(tile, d.lanes), max(1, d.workload.cpu.registers // height)) * d.lanes, d.span)


def _unroll(unroll: int, d: CpuPartialConfig) -> int:
    """Unrolled code is kept to about 32 vector instructions, past which it only compiles slowly."""
    values = 1 if d.formula.normalizes_rows else sum(step.values for step in d.format.steps)
    vectors = ceil_div(d.chosen.get("tile", 1), d.lanes)
    most = (d.lanes if d.formula.summed else 32 // vectors) // values  # each entry's sum takes a lane
    return min(unroll, power_below(most))


def _index_bits(bits: int, d: CpuPartialConfig) -> int:
    return bits if d.panel_columns <= 1 << 16 and not d.format.by_columns else 32


def _order(order: str, d: CpuPartialConfig) -> str:
    # These go over a chunk's rows a second time, so the rows must be neighbours in the result.
    revisits = d.signature.transposed or d.formula.fills_cells or (d.accumulates and d.formula.finishes)
    return (
        order if order in d.format.orders and not (order == "neighbours" and revisits) else d.format.orders[0]
    )


def _split(split: str, d: CpuPartialConfig) -> str:
    # The pieces of a cut row would not line up with the rows of a block, or resume in a panel.
    lines_up = not d.panel and "length" in d.format.orders
    plain_sum = (d.has_one_panel or d.vector_operand) and not d.formula.finishes and not d.is_half
    return "work" if split == "entries" and not (lines_up and plain_sum) else split


def _walks(d: CpuPartialConfig) -> bool:
    return not d.formula.moves_entries


def _can_unroll(d: CpuPartialConfig) -> bool:
    return bool(d.formula.summed) or (d.formula.combines and not d.format.by_columns)


def _can_panel(d: CpuPartialConfig) -> bool:
    entries_are_independent = d.formula.per_entry and not d.formula.normalizes_rows
    return d.format.paneled and (entries_are_independent or (d.formula.combines and not d.is_half))


def _reads_panels(d: CpuPartialConfig) -> bool:
    return d.has_one_panel and d.format.whole_rows


def _can_prefetch(d: CpuPartialConfig) -> bool:
    if d.signature.symbolic or d.format.by_columns:
        return False
    return d.iteration.extents[SUMMED] > 1 or (d.has_tiles and d.formula.combines)


def _can_stream(d: CpuPartialConfig) -> bool:
    if not d.has_one_panel or d.accumulates or d.is_half:
        return False
    if d.format.height * d.chosen["tile"] // d.lanes > d.workload.cpu.registers - 2:
        return False  # registers spilt among streaming stores made some runs nine times slower
    return all(n * d.itemsize % 64 == 0 for n in (d.iteration.size, d.chosen["tile"]))


# Each knob may depend on those before it. docs/tuning.md says what they do.
KNOBS = (
    Knob("vector_bits", (0, 128, 256, 512), 512, _walks, _vector_bits),
    Knob("tile", range(1, 1025), 64, lambda d: d.has_tiles, _tile),
    replace(UNROLL, applies=_can_unroll, fit=_unroll),
    Knob(
        "tile_tasks",
        FLAG,
        False,
        lambda d: _reads_panels(d) and d.chosen["tile"] < d.span,
    ),
    Knob("panel_kib", range(65537), 0, _can_panel, lambda kib, d: kib if d.panel_for(kib) else 0),
    Knob("pack", FLAG, False, _reads_panels, lambda on, d: on and 0 < d.panel_bytes <= _MAX_PACKED_BYTES),
    Knob("index_bits", (16, 32), 32, _walks, _index_bits, relevance=0.1),
    replace(ORDER, applies=_walks, fit=_order),
    Knob("threads", range(1, MAX_THREADS + 1), MAX_THREADS, fit=lambda n, d: min(n, d.workload.threads)),
    Knob("chunks", range(1, 65), 4, relevance=0.1),
    replace(SPLIT, applies=lambda d: _walks(d) and d.chosen["threads"] > 1, fit=_split),
    Knob("prefetch", range(129), 0, _can_prefetch),
    Knob("stream", FLAG, False, _can_stream),
)
