"""CPU schedules that suit a workload's size, and the changes to them that are worth a trial."""

from autosparse.backends.cpu.partial_config import CpuPartialConfig, copies_allowed, outgrows_l2, outgrows_l3
from autosparse.backends.cpu.permutes import permutes
from autosparse.backends.cpu.routines import ROUTINES
from autosparse.formats import Format
from autosparse.formats.orders import REORDERINGS
from autosparse.formats.window import Window
from autosparse.hardware.devices import Cpu
from autosparse.knobs import Config, Value
from autosparse.matrix.integers import ceil_div, power_below
from autosparse.ops.formulas import Shape
from autosparse.schedule.signature import Signature
from autosparse.schedule.workload import Workload

WORK_PER_THREAD = 6000  # vector operations: about what it costs to bring in another thread
_SHORT_ROW, _LONG_ROW = 5, 48  # steps
_ACCUMULATORS = 8  # vectors in a tile: enough for two FMA units of four cycles

_BAND_BYTES = 256  # of a linear layer's tile. Threads would share a wider one, and each transpose it
_MOST_REORDERED = 5_000_000  # blocks, on the off chance: reordering holds the pattern three times more
_TALLEST_SPMM_BLOCK = 8
_MOSTLY = 0.8
_LIKE_ROWS_FILL = 1.5  # of 2x1 blocks, up to which neighbouring rows are worth joining
_EVEN_PADDING = 1.1  # of unsorted slices, up to which sorting is not worth a map of the rows
_WIDER_WINDOW_SAVES = 1.17  # the ratio of fills from which a window of twice the vectors is worth its loads
ROW_MEANS = (1, _SHORT_ROW, _LONG_ROW)  # one for each default


def size_class(workload: Workload) -> tuple[Value, ...]:
    """Return all that the default config takes from a matrix."""
    if routine := ROUTINES.get(workload.op.formula.kind):
        return tuple(routine.usual_schedule(workload).values())
    row_mean = workload.pattern.row_mean
    return (
        *_default_threads(workload).values(),
        row_mean < _SHORT_ROW,
        row_mean < _LONG_ROW,
        outgrows_l2(workload),
        workload.coding is not None,
    )


def usual_schedule(partial_config: CpuPartialConfig, row_mean: float) -> dict[str, Value]:
    workload = partial_config.workload
    if routine := ROUTINES.get(workload.op.formula.kind):
        return routine.usual_schedule(workload)
    schedule = _default_threads(workload)
    if partial_config.vector_operand:
        schedule["unroll"] = _spmv_unroll(partial_config, row_mean)
        schedule["prefetch_matrix"] = not partial_config.format.is_plain  # CSR gains only from memory
        schedule["stream"] = True  # which applies only to a large result
    elif partial_config.has_tiles:
        vectors = ceil_div(partial_config.span, partial_config.lanes)
        room = (workload.cpu.registers - 2) // partial_config.format.height  # two are for the operands
        tile = vectors if vectors <= room else min(_ACCUMULATORS, power_below(room))
        if partial_config.signature.transposed:
            tile = min(tile, _BAND_BYTES // (partial_config.lanes * partial_config.itemsize))
        unroll = 4 if tile <= 2 and row_mean >= _SHORT_ROW else 1  # a narrow tile needs more sums
        schedule |= {"tile": tile * partial_config.lanes, "unroll": unroll}
    if workload.coding and (not partial_config.format.is_plain or partial_config.chosen["index_bits"] == 16):
        schedule["coding"] = workload.coding  # the default packs nothing, and so codes nothing
    if partial_config.formula.summed:
        schedule["unroll"] = 4
    return schedule


def work_of(signature: Signature, device: Cpu, shape: Shape, nnz: int) -> int:
    """Estimate how many vector operations a call takes."""
    (rows, cols), lanes = shape, device.vector_bits // 8 // signature.precision.accumulator.itemsize
    work = (nnz + 2 * rows) * ceil_div(signature.iteration.size, lanes)
    return work + rows * cols // lanes if signature.op.formula.fills_cells else work


def default_threads(
    signature: Signature, device: Cpu, shape: Shape, nnz: int, allowed: int
) -> tuple[int, int]:
    """Return the number of threads that a matrix of this size repays, and of chunks for each."""
    threads = max(1, work_of(signature, device, shape, nnz) // WORK_PER_THREAD)
    return min(threads, allowed), 4 if threads > 16 else 1


def _default_threads(workload: Workload) -> dict[str, Value]:
    threads, chunks = default_threads(
        workload.signature, workload.cpu, workload.pattern.shape, workload.pattern.nnz, workload.threads
    )
    if workload.signature.transposed:
        threads = min(threads, copies_allowed(workload, workload.pattern.shape[1] * _BAND_BYTES))
    return {"threads": threads, "chunks": chunks}


def _spmv_unroll(partial_config: CpuPartialConfig, row_mean: float) -> int:
    values = partial_config.format.steps[0].values
    steps = row_mean * partial_config.format.height / values
    if steps < _SHORT_ROW:
        return 1
    if values == 1:  # a row fills the vectors, and the wider they are, the more of it is left over
        return 8 if steps >= _LONG_ROW else 4
    return power_below(16 // values)


def usual_format_knobs(format: type[Format], workload: Workload) -> dict[str, Value]:
    partial_config = CpuPartialConfig(workload, {"vector_bits": workload.cpu.vector_bits})
    knobs = format.suggest(
        workload.features, lanes=partial_config.lanes, vector_operand=partial_config.vector_operand
    )
    return {"index_bits": 16, **knobs}


def variations(config: Config, workload: Workload) -> list[dict[str, Value]]:
    if routine := ROUTINES.get(workload.op.formula.kind):
        return routine.variations(config)
    features, device, partial_config = workload.features, workload.cpu, CpuPartialConfig(workload, config)
    row_bytes = max(partial_config.iteration.size, 1) * partial_config.itemsize
    changes: list[dict[str, Value]] = [{"order": "length"}, {"chunks": 2 * config["chunks"]}]
    if partial_config.vector_operand:
        changes.append({"unroll": 2 * config["unroll"]})
        changes.append({"format": "bsr", "block_rows": 4, "block_cols": 1, "unroll": 2})  # for short rows
        changes.append({"prefetch_matrix": not config.get("prefetch_matrix")})
    elif features.row_overlap > 0.3 and not partial_config.formula.moves_entries:
        changes.append(
            {"format": "grouped", "group_rows": 2, "tile": 6 * partial_config.lanes, "order": "natural"}
        )
    if partial_config.formula.summed:
        changes.append({"unroll": 8 if config["unroll"] < 8 else 4})
    if features.cols * row_bytes > device.l2 * 1024:
        changes.append({"prefetch": max(4, min(16, 4096 // row_bytes))})
    if features.cols * row_bytes > device.l3 * 1024 // 4:
        changes.append({"prefetch": far_prefetch(row_bytes)})
    for kib in (device.l1 * 3 // 4, device.l2 // 2):
        columns = kib * 1024 / (config.get("tile", partial_config.band) * partial_config.itemsize)
        if columns * features.density >= 3 or (kib > device.l1 and features.row_mean >= 30):
            changes.append(
                {"panel_kib": kib, "tile_tasks": True, "pack": True, "index_bits": 16, "chunks": 2}
            )
            changes.append({"panel_kib": kib, "index_bits": 16, "chunks": 2})
    if features.rows * row_bytes >= device.l3 * 1024 // 4:
        changes.append({"stream": True})
    if features.row_max * 4 * workload.threads > features.nnz:
        changes.append({"split": "entries"})
    if not partial_config.vector_operand and features.cols * row_bytes > device.l3 * 1024 // 2:
        changes.append({"order": "neighbours"})
    return changes


def suggestions(workload: Workload) -> list[dict[str, Value]]:
    """Return the changes that the matrix's blocks, density, size and values call for."""
    if workload.op.formula.is_routine:
        return []
    coded: dict[str, Value] = {"coding": workload.coding} if workload.coding else {}
    if not workload.signature.vector_operand:
        return [*_for_locality(workload), coded] if coded else _for_locality(workload)
    changes = [*_own_blocks(workload), *_windows(workload), *_slices(workload)]
    if _can_halve(workload):
        changes.insert(0, {"format": "sbsr", "chunks": 1, "prefetch": 16})
    if outgrows_l2(workload):
        changes.append({"prefetch_matrix": True})
    return [*changes, coded] if coded else changes


def _for_locality(workload: Workload) -> list[dict[str, Value]]:
    """Return the matrix's own blocks, and the orders in which distant rows share columns.

    With an operand that comes from memory, an order shows its worth only together with prefetching.
    """
    blocks, row_bytes = _own_blocks(workload), workload.signature.iteration.size * workload.dtype.itemsize
    operand_bytes = workload.pattern.shape[1] * row_bytes
    if operand_bytes <= workload.cpu.l2 * 1024:
        return blocks
    start: dict[str, Value] = blocks[0] if blocks else {}
    if operand_bytes > workload.cpu.last_cache_bytes // 4:
        start = {
            "format": "csr",
            **start,
            "prefetch": far_prefetch(row_bytes),
            "stream": outgrows_l3(workload),
        }
    changes = [start] if start else []
    if start and not blocks and workload.features.fill(2, 1) <= _LIKE_ROWS_FILL:  # as in a web graph
        changes.append(start | {"format": "bsr", "block_rows": 2, "block_cols": 1})
    if workload.pattern.nnz <= _MOST_REORDERED * int(start.get("block_rows", 1)) ** 2:
        changes += [start | {"order": order} for order in REORDERINGS]
    return changes


def far_prefetch(row_bytes: int) -> int:
    """Return how many entries ahead to fetch rows that come from memory, which takes long to answer."""
    return max(16, min(128, 16384 // row_bytes))


def _slices(workload: Workload) -> list[dict[str, Value]]:
    """Return slices for a large or coded matrix: in strips, plain, and in panels for short indices."""
    if not outgrows_l2(workload) and not workload.coding:
        return []
    is_even = workload.features.padding(16, sorted_rows=False) <= _EVEN_PADDING
    changes: list[dict[str, Value]] = [{"format": "sell", "order": "natural" if is_even else "length"}]
    if workload.features.diagonal_share > _MOSTLY:
        changes.insert(0, {"format": "dia", "slice_height": 16})
    if workload.pattern.shape[1] > 1 << 16:
        changes.append({"format": "sell", "panel_kib": 64 * workload.dtype.itemsize})
    return changes


def _own_blocks(workload: Workload) -> list[dict[str, Value]]:
    """Return the format that stores the matrix's own blocks, if it has any."""
    features = workload.features
    rows, cols = features.own_block
    if not workload.signature.vector_operand:
        rows, cols = min(rows, _TALLEST_SPMM_BLOCK), 1
    if rows * cols == 1 or not workload.signature.has_zero:
        return []
    is_aligned = (
        workload.features_with((rows, cols)).fill(rows, cols) <= features.unaligned_fill(rows, cols) + 0.02
    )
    return [{"format": "bsr" if is_aligned else "ubsr", "block_rows": rows, "block_cols": cols}]


def _can_halve(workload: Workload) -> bool:
    """Return whether the matrix is symmetric and made of blocks. Single entries are not worth mirroring."""
    return workload.is_symmetric and workload.features.own_block[0] > 1


def _windows(workload: Workload) -> list[dict[str, Value]]:
    """Return the windows that this processor reads in registers, if they are not mostly padding."""
    lanes = workload.cpu.vector_bits // 8 // workload.dtype.itemsize
    sizes = [n * lanes for n in (1, 2, 4) if permutes(workload.cpu, workload.dtype.name, lanes, n * lanes)]
    if not workload.signature.vector_operand or not sizes:
        return []
    changes: list[dict[str, Value]] = []
    for order in Window.orders:
        fills = {size: Window(lanes, size).fill(workload.features, order) for size in sizes}
        size = min(sizes, key=lambda size: fills[size] * _WIDER_WINDOW_SAVES ** sizes.index(size))
        if fills[size] <= 0.5 + lanes / 4:  # a step takes about as long as four scalar loads
            changes.append({"format": "window", "slice_height": lanes, "window": size, "order": order})
    return changes


def is_worth_timing(config: Config, workload: Workload) -> bool:
    """Rule out formats whose trick would go unused, and streaming stores to a result that fits the cache.

    Timing does not show what such stores cost whoever next reads the result.
    """
    if routine := ROUTINES.get(workload.op.formula.kind):
        return routine.is_worth_timing(config, workload)
    if config.get("stream") and not outgrows_l3(workload):
        return False
    if config.format == "ubsr":  # with blocks of one entry it is CSR
        return config["block_rows"] * config["block_cols"] > 1
    if config.format == "sbsr":
        return _can_halve(workload)
    if "window" in config and workload.signature.vector_operand:
        lanes = CpuPartialConfig(workload, config).lanes
        in_registers = permutes(workload.cpu, workload.dtype.name, lanes, config["window"])
        return in_registers and config["slice_height"] % lanes == 0
    return True
