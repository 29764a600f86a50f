"""Dense plus sparse: a chunk's rows are copied to the result, and then its entries are added there."""

from __future__ import annotations

from autosparse.codegen.compiler import T
from autosparse.codegen.cpu.task import Task
from autosparse.codegen.cpu.views import rolled_loop
from autosparse.codegen.ir import Array, Expr, branch, let, loop, splat, when
from autosparse.frame import RESULT


def emit(task: Task) -> None:
    dense = task.dense[task.spec.operands[0].name]
    batches, dense_rows, dense_columns = (let(task.shapes[n]) for n in range(3))
    for batch in loop(batches):
        out = task.dense[RESULT] + let(batch * task.rows * task.columns)
        for row in task.chunk_rows():
            source = dense + let((batch * dense_rows + T.min(row, dense_rows - 1)) * dense_columns)
            _copy_row(task, source, out + row * task.columns, dense_columns > 1)
        for section, _ in task.sections():
            for unit in task.units(section):
                for run in unit.runs:
                    for step in run.steps():
                        for entry in task.entries(unit, run, step):
                            with when(entry.is_real):
                                cell = out + (entry.row * task.columns + entry.column)
                                cell.store(cell.load() + task.values.load(entry.number))


def _copy_row(task: Task, source: Array, target: Array, has_columns: Expr) -> None:
    lanes = task.spec.lanes
    whole = let(task.columns // lanes)
    for is_row in branch(has_columns):
        for first, count, size in ((0, whole, lanes), (whole * lanes, task.columns % lanes, 1)):
            for n in rolled_loop(count):
                at = first + n * size
                target.store(source.load(at, size) if is_row else splat(source.load(), size), at, size)
