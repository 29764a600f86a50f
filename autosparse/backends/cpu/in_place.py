"""Products that run on a caller's own CSR or CSC arrays, and so follow every change to them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from autosparse.backends.base import PackedKernel
from autosparse.backends.cpu.defaults import far_prefetch
from autosparse.backends.cpu.modules import load_code
from autosparse.backends.cpu.program import program_for
from autosparse.dtypes import name_of
from autosparse.formats.chunks import chunk_bounds
from autosparse.hardware.devices import Cpu
from autosparse.matrix.integers import power_below
from autosparse.ops.formulas import Shape
from autosparse.ops.terms import VALUE
from autosparse.runtime.arrays import CACHE_LINE, allocator, for_kernel
from autosparse.schedule.pin import Pin

# The configs that move no entry.
IN_PLACE = Pin("csr", {"order": "natural", "panel_kib": 0, "pack": False, "index_bits": 32, "split": "work"})

_ENTRIES_PER_ROW = 4  # that a thread must have, to repay a copy of the result of its own
_SAMPLED_RUNS, _RUN = 4, 2048  # indices
_SCATTERED = 0.3  # the share of entries that read another cache line of a vector, from which prefetching pays


class InPlaceProduct:
    """Multiplies any valid matrix of one shape by an operand of one shape, with a kernel's schedule."""

    def __init__(
        self, index_dtype: np.dtype, sample: np.ndarray, shape: Shape, indptr: Any, kernel: PackedKernel
    ) -> None:
        """Given an `indptr`, the arrays are CSC's, and that one balances the threads. See `sample_of`."""
        workload, index = kernel.workload, name_of(index_dtype)
        spec = replace(kernel.plan.spec, index_dtype=index, pointer_dtype=index, trusts_pointers=False)
        layout, self._copies = kernel.layout, 1
        if indptr is not None:
            spec = replace(
                spec, format=replace(spec.format, by_columns=True, whole_rows=False, is_plain=False)
            )
            spec = replace(spec, unroll=1, prefetch=0, stream=False, band=0)
            layout, self._copies = _by_columns(kernel, indptr)
        if not spec.prefetch:
            columns = workload.pattern.shape[1 if indptr is None else 0]
            row_bytes = math.prod(shape[1:]) * workload.dtype.itemsize
            spec = replace(spec, prefetch=_prefetch_distance(workload.cpu, sample, columns, row_bytes))
        kernel = PackedKernel(workload, replace(kernel.plan, spec=spec), load_code(spec), layout)
        shapes = {workload.op.operands[0].name: shape}
        self._program = program_for(
            kernel, shapes, {VALUE.name: None}, per_call=("pointers", "indices", VALUE.name)
        )
        self._new_output = allocator((self._copies, workload.pattern.shape[0], *shape[1:]), workload.dtype)
        self._dtypes = index_dtype, index_dtype, workload.dtype, workload.dtype

    def run(self, operands: Sequence[np.ndarray], out: None) -> np.ndarray:
        """Take `indptr`, `indices`, `data` and the operand, and return a new result."""
        self._program(list(map(for_kernel, operands, self._dtypes)), copies := self._new_output())
        return copies[0] if self._copies == 1 else copies.sum(axis=0)


def sample_of(indices: np.ndarray) -> np.ndarray:
    """Return a few runs of a matrix's indices, which show whether they are scattered."""
    starts = np.arange(_SAMPLED_RUNS) * len(indices) // _SAMPLED_RUNS
    return np.concatenate(
        [indices[start : start + min(_RUN, len(indices) // _SAMPLED_RUNS + 1)] for start in starts]
    )


def _prefetch_distance(cpu: Cpu, sample: np.ndarray, rows: int, row_bytes: int) -> int:
    """Return how many entries ahead to fetch the rows of a dense array that the indices name, or 0."""
    if rows * row_bytes <= 2 * cpu.l2 * 1024:
        return 0
    is_scattered = len(np.unique(sample // max(1, CACHE_LINE // row_bytes))) > _SCATTERED * len(sample)
    return power_below(far_prefetch(row_bytes)) if is_scattered else 0


def _by_columns(kernel: PackedKernel, indptr: np.ndarray) -> tuple[Any, int]:
    """Return a layout in which each thread adds a range of columns to its own result, and their number.

    The kernel takes those results for the chunks of one tall matrix.
    """
    rows = kernel.workload.pattern.shape[0]
    copies = max(1, min(kernel.plan.config["threads"], int(indptr[-1]) // (_ENTRIES_PER_ROW * max(rows, 1))))
    bounds = chunk_bounds(indptr, copies, balanced=True, multiple=1)
    sections = np.array([[stop - start, start, 0, start, 0, 0] for start, stop in pairwise(bounds)])
    chunks = np.arange(copies + 1)
    return replace(kernel.layout, chunks=chunks, bounds=chunks * rows, sections=sections.ravel()), copies
