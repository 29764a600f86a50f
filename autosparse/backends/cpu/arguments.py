"""What a CPU kernel is called with, apart from the operands and the result."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from autosparse.backends.cpu.layout import CpuLayout
from autosparse.backends.cpu.plan import ROW_BUFFER_GAP, CpuPlan, CpuSpec
from autosparse.matrix.pattern import Pattern
from autosparse.ops.formulas import Shape
from autosparse.runtime.launch import Scratch
from autosparse.schedule.workload import Workload


def arguments_for(
    workload: Workload,
    plan: CpuPlan,
    layout: CpuLayout,
    values: Mapping[str, Any],
    numbers: Sequence[Any],
    run_time_nnz: Any = None,
) -> dict[str, Any]:
    """Return arrays and `Scratch` by their names in `CpuSpec.arguments`.

    `values` is what `pack_values` returns, and `sizes` a list, which may hold symbols. For a matrix that only
    comes at run time, give its number of entries,
    and replace `row_buffer_starts` with the number of entries before each chunk.
    """
    spec, pattern = plan.spec, workload.pattern
    panel_columns = plan.layout_options.panel or pattern.shape[1]
    given = {"sizes": [*pattern.shape, panel_columns, *numbers], "indptr": pattern.indptr, **values}
    arrays = vars(layout) | given
    if spec.row_buffers:
        arrays |= _row_buffers(pattern, spec, layout, run_time_nnz)
    if "packed" in spec.arguments:  # it starts as zeros, since a short band leaves lanes unwritten
        arrays["packed"] = _for_each_thread(plan, panel_columns * spec.packed_stride, zeroed=True)
    if spec.transposed:
        arrays["staged"] = _for_each_thread(plan, int(np.diff(layout.bounds).max()) * spec.band)
    if spec.spare_rows:
        arrays["spare"] = Scratch((len(layout.spare_rows), spec.iteration.size), spec.accumulator)
    return {name: arrays[name] for name in spec.arguments}


def _for_each_thread(plan: CpuPlan, length: int, *, zeroed: bool = False) -> Scratch:
    """Describe an array with a line for each thread, padded so that threads share no cache line."""
    return Scratch((plan.config["threads"], (length // 32 + 1) * 32), plan.spec.accumulator, zeroed)


def _row_buffers(pattern: Pattern, spec: CpuSpec, layout: CpuLayout, run_time_nnz: Any) -> dict[str, Any]:
    """Give each chunk room for its longest row. Together they never have room for more than all entries."""
    room = np.minimum(np.diff(layout.starts), pattern.longest_row)
    entries = int(room.sum()) if run_time_nnz is None else run_time_nnz
    buffers = {
        name: Scratch((1, entries * size + len(room) * ROW_BUFFER_GAP), spec.arguments[name])
        for name, size in spec.row_buffers.items()
    }
    return {"row_buffer_starts": (np.cumsum(room) - room).astype(np.int32), **buffers}


def task_count(plan: CpuPlan, layout: CpuLayout, numbers: Sequence[Any]) -> Any:
    spec = plan.spec
    features = numbers[0] if spec.transposed else spec.iteration.size
    return (len(layout.chunks) - 1) * ((features + spec.band - 1) // spec.band if spec.band else 1)


def shape_numbers(workload: Workload, plan: CpuPlan, shapes: Mapping[str, Shape]) -> list[Any]:
    """Return what the kernel reads from `sizes` about the shapes that its code leaves open."""
    signature, formula = workload.signature, workload.op.formula
    if formula.fills_cells:
        *batch, rows, cols = (1, 1, *next(iter(shapes.values())))
        return [math.prod(batch), rows, cols]
    if plan.spec.transposed:
        return [math.prod(shapes[workload.op.operands[0].name][:-1])]
    if not signature.symbolic:
        return []
    features = workload.op.features(workload.pattern.size, shapes)
    return signature.iteration_at(signature.nominal | features).numbers()
