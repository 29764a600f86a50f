"""The cost model's inputs: the matrix, the call, the knobs, and what follows from those and the device.

Sizes are relative to the device's caches and registers, so that what is learnt carries over to another
device. A saved model asks for its inputs by name. So never change a name's meaning, and when you add one,
raise the format's version in `cost.py`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from autosparse.backends.configs import KNOBS
from autosparse.dtypes import numpy_dtype
from autosparse.formats import FORMATS
from autosparse.formats.orders import REORDERINGS
from autosparse.hardware.devices import Cpu
from autosparse.knobs import Config
from autosparse.matrix.codings import CODINGS
from autosparse.matrix.integers import ceil_div
from autosparse.matrix.neighbourhoods import CAPACITY
from autosparse.matrix.scales import SCALED
from autosparse.records.cases import Case

Inputs = dict[str, float]

_CALL_INPUTS = ("operand row bytes", "last axis", "element bytes", "threads allowed", "device vector bits")
_FORMAT_INPUTS = (
    "fill",
    "indices per entry",
    "operand reads per entry",
    "bytes moved per entry",
    "coded bytes per entry",
    "imbalance",
    "packed matrix over L2",
    "row length in a panel",
    "L1 misses per entry",
    "L2 misses per entry",
    "L3 misses per entry",
)


def table(case: Case, configs: Sequence[Config], names: Sequence[str]) -> np.ndarray:
    """Return a row of the named inputs for each config. An input that does not apply is NaN."""
    shared = _of_case(case)
    rows = (shared | _of_knobs(config) | _of_both(case, config) for config in configs)
    return np.array([[row.get(name, math.nan) for name in names] for row in rows], np.float32)


def inputs_of(case: Case, config: Config) -> Inputs:
    return _of_case(case) | _of_knobs(config) | _of_both(case, config)


def features_in(case: Case, config: Config) -> Inputs:
    """Return the inputs that describe the matrix, without those that depend only on the call or schedule."""
    own = {
        name: value
        for name, value in _of_case(case).items()
        if name not in (f"operator {case.kind}", *_CALL_INPUTS)
    }
    return own | {name: value for name, value in _of_both(case, config).items() if name in _FORMAT_INPUTS}


def _of_knobs(config: Config) -> Inputs:
    knobs = {name: KNOBS[name].encode(value) for name, value in config.items() if name != "format"}
    return {f"format {config.format}": 1.0, **knobs}


def _of_case(case: Case) -> Inputs:
    f, row_bytes = case.features, case.size * case.itemsize
    inputs: Inputs = {
        f"operator {case.kind}": 1.0,
        "operand row bytes": row_bytes,
        "last axis": case.width or 0,
        "element bytes": case.itemsize,
        "threads allowed": case.threads,
        "entries": f.nnz,
        "rows": f.rows,
        "density": f.density,
        "row length": f.row_mean,
        "length of an entry's row": f.row_mean + f.row_variance / max(f.row_mean, 1e-9),
        "column length": f.nnz / max(f.cols, 1),
        "row length spread": math.sqrt(f.row_variance) / max(f.row_mean, 1),
        "padding of row pairs": f.padding(2, sorted_rows=False),
        "padding of unsorted rows": f.padding(8, sorted_rows=False),
        "share of empty rows": f.empty_rows / max(f.rows, 1),
        "locality": f.locality,
        "row overlap": f.row_overlap,
        "share on diagonals": f.diagonal_share,
        "rows in its own block": f.own_block[0],
        "columns in its own block": f.own_block[1],
        "fill of its own block": f.unaligned_fill(*f.own_block),
    }
    if f.neighbourhood_misses is not None:
        inputs["misses that reordering saves"] = f.miss_share(CAPACITY) - f.neighbourhood_misses
    if cpu := case.cpu:
        operand, result = f.cols * row_bytes / 1024, f.rows * row_bytes / 1024
        matrix = f.nnz * (4 + case.itemsize) / 1024
        inputs |= {
            "device vector bits": cpu.vector_bits,
            "operand over L1": operand / cpu.l1,
            "operand over L2": operand / cpu.l2,
            "operand band over L2": min(2 * f.bandwidth, f.cols) * row_bytes / 1024 / cpu.l2,
            "result over L2": result / case.threads / cpu.l2,
            "working set over L3": (operand + result + matrix) / cpu.l3,
        }
        inputs |= {f"share of {name} misses": f.miss_share(size / row_bytes) for name, size in _caches(cpu)}
    return inputs


def _of_both(case: Case, config: Config) -> Inputs:
    """Return estimates of the work and memory traffic of this config on this case."""
    f, get = case.features, config.get
    format = FORMATS[config.format].of(config)
    order, threads = get("order", "natural"), get("threads", 1)
    step = format.steps[-1]
    fill, indices = format.fill(f, order), format.indices(f, order)
    reads = indices * len(set(step.columns)) / step.indices  # of the operand's rows, for each entry
    matrix_bytes = fill * case.itemsize + indices * get("index_bits", 32) / 8
    lanes = max(1, get("vector_bits", 0) // 8 // case.itemsize)
    tile = get("tile", case.size)
    tiles, vectors = ceil_div(case.size, tile), ceil_div(tile, lanes)
    band_bytes = (tile if get("tile_tasks") or case.kind == "linear" else case.size) * case.itemsize
    columns = max(1, min(get("panel_kib", 0) * 1024 / band_bytes or f.cols, f.cols))  # in a panel
    row_entries = f.row_mean * columns / max(f.cols, 1)
    tasks = threads * get("chunks", 1)
    inputs: Inputs = {
        "fill": fill,
        "indices per entry": indices,
        "operand reads per entry": reads,
        "bytes moved per entry": matrix_bytes + reads * case.size * case.itemsize,
        "vector loads per entry": indices + reads + fill / min(lanes, step.values),
        "rows in a unit": format.height,
        "vectors of values in a pass": step.values * get("unroll", 1) / lanes,
        "passes over a row": row_entries * format.height * indices / step.indices / get("unroll", 1),
        "row length in a panel": row_entries,
        "panels": f.cols / columns,
        "tiles in a row": tiles,
        "share of tiles used": case.size / (tiles * vectors * lanes),
        "vectors in a pass": vectors * step.values * get("unroll", 1),
        "work for a thread": (f.nnz + 2 * f.rows) * ceil_div(case.size, lanes) / threads,
        "share of threads used": threads / case.threads,
        "coded bytes per entry": fill * _value_bytes(case, config) + indices * get("index_bits", 32) / 8,
        "imbalance": 0 if get("split") == "entries" else f.row_max * threads / max(f.nnz, 1),
        "longest unit over a task": format.height * f.row_max * tasks / max(f.nnz, 1),
        "padding beside the longest row": format.pads * (format.height - 1) * f.row_max / max(f.nnz, 1),
        "uses of a column in a task": f.nnz / max(f.cols, 1) / tasks * (tiles if get("tile_tasks") else 1),
        "bytes prefetched": get("prefetch", 0) * band_bytes,
        "prefetch over row length": get("prefetch", 0) / max(row_entries, 1),
    }
    if cpu := case.cpu:
        inputs |= {
            "share of vector width": get("vector_bits", 0) / cpu.vector_bits,
            "share of registers": format.height * vectors / cpu.registers,
            "panel over L1": columns * band_bytes / 1024 / cpu.l1,
            "panel over L2": columns * band_bytes / 1024 / cpu.l2,
            "packed matrix over L2": f.nnz * matrix_bytes / threads / 1024 / cpu.l2,
        }
        for name, size in _caches(cpu):
            capacity = size / band_bytes
            misses = f.miss_share(capacity)
            if columns < f.cols:  # each task reads a panel once, and again what does not fit
                misses = min(misses, max(tasks * f.cols / max(f.nnz, 1), 1 - capacity / columns))
            inputs[f"{name} misses per entry"] = misses * reads
            inputs[f"{name} bytes missed per entry"] = misses * reads * case.size * case.itemsize
            if order in REORDERINGS and f.neighbourhood_misses is not None:
                misses = min(misses, f.neighbourhood_misses)
            inputs[f"{name} bytes missed in this order"] = misses * reads * case.size * case.itemsize
    return inputs


def _value_bytes(case: Case, config: Config) -> int:
    if (coding := CODINGS.get("equal" if config.get("coding") == SCALED else config.get("coding"))) is None:
        return case.itemsize
    return numpy_dtype(coding.dtype).itemsize if coding.dtype else 0


def _caches(cpu: Cpu) -> list[tuple[str, int]]:
    return [("L1", cpu.l1 * 1024), ("L2", cpu.l2 * 1024), ("L3", cpu.l3 * 1024)]
