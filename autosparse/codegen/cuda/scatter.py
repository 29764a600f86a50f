"""Dense plus sparse: one launch copies the dense operand, and the next writes the cells that have entries."""

from __future__ import annotations

from autosparse.codegen.compiler import T
from autosparse.codegen.cuda.task import Task, Unit
from autosparse.codegen.cuda.threads import ceiling, divided, launch, times
from autosparse.codegen.ir import Expr, Register, as_long_as, i64, let, when
from autosparse.frame import HEADS, INNER, RESULT
from autosparse.ops.terms import VALUE

_BLOCK = 256


def emit(task: Task) -> None:
    dense, rows, columns = task.spec.operands[0].name, task.sizes["rows"], task.sizes["columns"]

    def cell(name: str, batch: Expr, row: Expr, column: Expr) -> Expr:
        strides = task.strides[name]
        return batch * strides[HEADS] + row * strides[0] + column * strides[INNER]

    cells = task.extents[HEADS] * rows * columns
    for block, thread in launch(cells, _BLOCK):
        with when((number := let(block * _BLOCK + i64(thread))) < cells):
            line, column = divided(number, columns)
            task.dense[RESULT].store(
                task.dense[dense].load(cell(dense, *divided(line, rows), column)), number
            )
    for unit in task.units():
        lanes = task.spec.entry_lanes
        for turn in times(ceiling(unit.count - task.entry_lane, lanes)):
            slot = let(i64(unit.first + turn * lanes + task.entry_lane))
            indices = task.arrays["indices"].array()
            column = let(indices[slot])
            with when(T.if_then_else(slot > i64(unit.first), indices[slot - 1] < column, True)):
                [start] = task.dense[dense].load(cell(dense, unit.part, unit.home, column))
                total = _plus_duplicates(task, unit, slot, start)
                task.dense[RESULT].store([total], cell(RESULT, unit.part, unit.home, column))


def _plus_duplicates(task: Task, unit: Unit, first: Expr, start: Expr) -> Expr:
    """The first entry of a cell adds all of them, so that no two lanes write to it."""
    indices, end = task.arrays["indices"].array(), i64(unit.first + unit.count)
    slot, total = Register("int64", 1, first), Register(task.spec.arithmetic, 1, start)
    entries = task.arrays["entries"].array() if task.spec.maps_entries else None
    values = task.arrays[VALUE.name].array()
    with as_long_as(T.if_then_else(slot.value < end, T.EQ(indices[slot.value], indices[first]), False)):
        total.set(total.value + values.load(slot.value if entries is None else entries[slot.value]))
        slot.set(slot.value + 1)
    return total.value
