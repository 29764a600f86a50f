"""Kernels for a pattern that is on the GPU, and of which the host knows only the size.

Nothing is packed, and the kernel itself finds and cuts the long rows.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from cachetools import LRUCache

from autosparse.backends.cuda import modules
from autosparse.backends.cuda.call import GpuCall
from autosparse.backends.cuda.partial_config import merges_pieces
from autosparse.backends.cuda.plan import CudaPlan, CudaSpec, iteration_of, reads_entry_numbers
from autosparse.backends.cuda.program import CudaProgram, Sizes
from autosparse.backends.defaults import with_defaults
from autosparse.knobs import Config
from autosparse.matrix.integers import ceil_div, power_below
from autosparse.runtime.device_csr import UNPACKED, DeviceCsr
from autosparse.runtime.gpu_arrays import GpuArray
from autosparse.runtime.operands import Operands
from autosparse.schedule.workload import Workload

_PASSED = ("pointers", "indptr", "indices", "entries", "entry_rows")
_LEAST_PIECE, _STEPS_IN_PIECE = 256, 64  # entries, and steps for each entry lane

_specs = LRUCache[Any, CudaSpec](256)  # so that a stream of graphs of many sizes is planned once
_lock = threading.Lock()


class UnpackedCall:
    def __init__(
        self, workload: Workload, choices: Config | None, operands: Operands, dtype: np.dtype
    ) -> None:
        self._call = GpuCall(partial(_program, workload, choices, operands), workload, operands, dtype)

    def run(self, matrix: DeviceCsr, inputs: Sequence[Any]) -> Any:
        indptr, indices, order, entry_rows = (array.data_ptr() for array in matrix)
        return self._call.run(inputs, None, (indptr, indptr, indices, order, entry_rows))


def _program(
    workload: Workload, choices: Config | None, operands: Operands, like: GpuArray, aligned: bool
) -> CudaProgram:
    rows, columns, nnz = workload.pattern.size
    row_mean = power_below(workload.pattern.row_mean)
    key = workload.signature, workload.gpu.arch, choices, row_mean, aligned
    with _lock:
        if (spec := _specs.get(key)) is None:
            spec = _specs[key] = _plan(workload, choices, row_mean, aligned)
    pieces = ceil_div(nnz, spec.piece_length) if spec.piece_length else 0
    sizes = Sizes(rows, columns, items=pieces + rows, merges=pieces, scratch_lines=pieces)
    iteration = iteration_of(workload, operands.shapes)
    return CudaProgram(modules.load_binary, spec, like.device, sizes, iteration, {}, _PASSED)


def _plan(workload: Workload, choices: Config | None, row_mean: float, aligned: bool) -> CudaSpec:
    formula, chosen = workload.op.formula, dict(choices or {})
    config = with_defaults(chosen | dict(UNPACKED.knobs) | {"longest": 0}, workload, row_mean)
    spec = CudaPlan.of(workload, config, aligned=aligned, packs_values=False).spec
    spec = replace(spec, maps_entries=reads_entry_numbers(formula, packs_values=False))
    if "longest" not in config:  # the formula's rows cannot be cut
        return spec
    piece_length = chosen.get("longest") or max(_LEAST_PIECE, _STEPS_IN_PIECE * spec.entry_lanes)
    return replace(spec, piece_length=piece_length, merges=merges_pieces(formula))
