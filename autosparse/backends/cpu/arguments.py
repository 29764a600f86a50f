"""What a CPU kernel is called with, apart from the operands and the result."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from autosparse.backends.cpu.layout import CpuLayout
from autosparse.backends.cpu.plan import CpuPlan
from autosparse.ops.formulas import Shape
from autosparse.ops.terms import VALUE
from autosparse.runtime.launch import Scratch
from autosparse.schedule.workload import Workload


def arguments_for(
    workload: Workload,
    plan: CpuPlan,
    layout: CpuLayout,
    values: Any,
    numbers: Sequence[Any],
    longest_row: Any = None,
) -> dict[str, Any]:
    """Return arrays and `Scratch` by their names in `CpuSpec.arguments`.

    `sizes` is a list, which may hold symbols.
    """
    spec, threads, pattern = plan.spec, plan.config["threads"], workload.pattern
    panel_columns = plan.layout_options.panel or pattern.shape[1]
    given = {"sizes": [*pattern.shape, panel_columns, *numbers], "indptr": pattern.indptr, VALUE.name: values}
    arrays = vars(layout) | given

    def longest() -> Any:
        return pattern.longest_row if longest_row is None else longest_row

    lengths = {
        "packed": lambda: panel_columns * spec.packed_stride,
        "staged": lambda: int(np.diff(layout.bounds).max()) * spec.band,
        "weights": lambda: (longest() + 1) * spec.lanes,
        "listed": lambda: 2 * longest(),
    }

    def scratch(name: str, dtype: str) -> Scratch:
        """Describe an array with a line for each thread, padded so that threads share no cache line.

        A packed panel starts as zeros, since a short band leaves lanes unwritten.
        """
        if name == "spare":
            return Scratch((len(layout.spare_rows), spec.iteration.size), dtype)
        return Scratch((threads, (lengths[name]() // 32 + 1) * 32), dtype, name == "packed")

    return {name: arrays[name] if name in arrays else scratch(name, t) for name, t in spec.arguments.items()}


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
