"""The CPU schedule's knobs."""

from __future__ import annotations

from dataclasses import replace

from autosparse.backends.cpu.partial_config import CpuPartialConfig, copies_allowed, outgrows_l2, outgrows_l3
from autosparse.backends.cpu.routines import knobs as routine_knobs
from autosparse.backends.knobs import FLAG, ORDER, UNROLL
from autosparse.formats.orders import REORDERINGS
from autosparse.hardware.threads import MAX_THREADS
from autosparse.knobs import Knob
from autosparse.matrix.codings import CODINGS
from autosparse.matrix.integers import ceil_div, power_below
from autosparse.matrix.scales import SCALED
from autosparse.ops.iteration import INNER, SUMMED
from autosparse.runtime.arrays import CACHE_LINE

_MAX_PACKED_BYTES = 4 << 20  # of each thread's copy of the dense operand


def _vector_bits(bits: int, config: CpuPartialConfig) -> int:
    bits = min(bits, config.workload.cpu.vector_bits)
    if config.vector_operand:
        return bits
    row_bits = 1 << (8 * config.itemsize * config.iteration.extents[INNER] - 1).bit_length()
    return max(128, min(bits, row_bits) if config.formula.combines else bits)


def _tile(tile: int, config: CpuPartialConfig) -> int:
    height = config.format.height if config.formula.combines else 1
    return min(
        min(ceil_div(tile, config.lanes), max(1, config.workload.cpu.registers // height)) * config.lanes,
        config.span,
    )


def _unroll(unroll: int, config: CpuPartialConfig) -> int:
    """Limit unrolled code to about 32 vector instructions, past which it only compiles slowly."""
    values = 1 if config.formula.normalizes_rows else sum(step.values for step in config.format.steps)
    vectors = ceil_div(config.chosen.get("tile", 1), config.lanes)
    most = (
        config.lanes if config.formula.summed else 32 // vectors
    ) // values  # each entry's sum takes a lane
    return min(unroll, power_below(most))


def _index_bits(bits: int, config: CpuPartialConfig) -> int:
    return bits if config.panel_columns <= 1 << 16 and not config.format.by_columns else 32


def _order(order: str, config: CpuPartialConfig) -> str:
    # These go over a chunk's rows a second time, so the rows must be neighbours in the result.
    revisits = (
        config.signature.transposed
        or config.formula.fills_cells
        or (config.accumulates and config.formula.finishes)
    )
    if order not in config.format.orders or (order in REORDERINGS and revisits):
        return config.format.orders[0]
    return order


def _split(split: str, config: CpuPartialConfig) -> str:
    # The pieces of a cut row would not line up with the rows of a block, or resume in a panel.
    lines_up = not config.panel and "length" in config.format.orders
    plain_sum = (
        (config.has_one_panel or config.vector_operand) and not config.formula.finishes and not config.is_half
    )
    return "work" if split == "entries" and not (lines_up and plain_sum) else split


def _threads(threads: int, config: CpuPartialConfig) -> int:
    threads = min(threads, config.workload.threads)
    if config.chosen.get("schedule") == "serial":  # threads can only share the right-hand sides
        return min(threads, ceil_div(max(config.iteration.size, 1) * config.itemsize, CACHE_LINE))
    if config.signature.transposed or config.chosen.get("pack"):
        return min(threads, copies_allowed(config.workload, config.panel_bytes))
    return threads


def _walks(config: CpuPartialConfig) -> bool:
    return not (config.formula.moves_entries or config.formula.is_routine)


def _can_split(config: CpuPartialConfig) -> bool:
    return (_walks(config) or config.formula.has_second_matrix) and config.chosen["threads"] > 1


def _can_unroll(config: CpuPartialConfig) -> bool:
    if config.formula.solves_rows_in_turn:
        return config.signature.width == 1
    return bool(config.formula.summed) or (config.formula.combines and not config.format.by_columns)


def _can_panel(config: CpuPartialConfig) -> bool:
    entries_are_independent = config.formula.per_entry and not config.formula.normalizes_rows
    return config.format.paneled and (
        entries_are_independent or (config.formula.combines and not config.is_half)
    )


def _reads_panels(config: CpuPartialConfig) -> bool:
    return config.has_one_panel and config.format.whole_rows


def _can_prefetch(config: CpuPartialConfig) -> bool:
    if config.signature.symbolic or config.format.by_columns:
        return False
    if config.vector_operand:  # where one index serves a block, and the vector has left the L2 cache
        is_large = config.panel_bytes > config.workload.cpu.l2 * 1024
        return is_large and all(step.values > 2 * step.indices for step in config.format.steps)
    return config.iteration.extents[SUMMED] > 1 or (config.has_tiles and config.formula.combines)


def _can_prefetch_matrix(config: CpuPartialConfig) -> bool:
    return config.vector_operand and not config.format.by_columns and outgrows_l2(config.workload)


def _can_code(config: CpuPartialConfig) -> bool:
    can_decode = not config.format.by_columns and (config.vector_operand or not config.format.pads)
    return config.workload.can_use_traits and can_decode and config.workload.coding is not None


def _coding(coding: str, config: CpuPartialConfig) -> str:
    return coding if coding == "plain" else config.workload.coding or "plain"


def _can_stream(config: CpuPartialConfig) -> bool:
    if config.vector_operand:  # where a row block's sums are stored as they lie in whole vectors
        in_order = config.chosen["order"] == "natural" and config.chosen.get("split") != "entries"
        fills_lines = config.format.height * config.itemsize % 64 == 0 and not config.format.shape.can_mirror
        return (
            in_order
            and fills_lines
            and not (config.accumulates or config.is_half)
            and outgrows_l3(config.workload)
        )
    if not config.has_one_panel or config.accumulates or config.is_half:
        return False
    if config.format.height * config.chosen["tile"] // config.lanes > config.workload.cpu.registers - 2:
        return False  # registers spilt among streaming stores made some runs nine times slower
    return all(n * config.itemsize % 64 == 0 for n in (config.iteration.size, config.chosen["tile"]))


# Each knob may depend on those before it. docs/tuning.md says what they do.
KNOBS = (
    *routine_knobs.KNOBS,
    Knob("vector_bits", (0, 128, 256, 512), 512, _walks, _vector_bits),
    Knob("tile", range(1, 1025), 64, lambda config: config.has_tiles, _tile),
    replace(UNROLL, applies=_can_unroll, fit=_unroll),
    Knob(
        "tile_tasks",
        FLAG,
        False,
        lambda config: _reads_panels(config) and config.chosen["tile"] < config.span,
    ),
    Knob("panel_kib", range(65537), 0, _can_panel, lambda kib, config: kib if config.panel_for(kib) else 0),
    Knob(
        "pack",
        FLAG,
        False,
        _reads_panels,
        lambda on, config: on and 0 < config.panel_bytes <= _MAX_PACKED_BYTES,
    ),
    Knob("index_bits", (16, 32), 32, _walks, _index_bits, relevance=0.1),
    replace(ORDER, applies=_walks, fit=_order),
    Knob(
        "threads",
        range(1, MAX_THREADS + 1),
        MAX_THREADS,
        fit=_threads,
    ),
    Knob("chunks", range(1, 65), 4, lambda config: "schedule" not in config.chosen, relevance=0.1),
    Knob("split", ("rows", "work", "entries"), "work", _can_split, _split, relevance=0.1),
    Knob("prefetch", range(257), 0, _can_prefetch),
    Knob("prefetch_matrix", FLAG, False, _can_prefetch_matrix),
    Knob("coding", ("plain", *CODINGS, SCALED), "plain", _can_code, _coding),
    Knob("stream", FLAG, False, _can_stream),
)
