"""Dense plus sparse: one launch copies the dense operand, and the next writes the cells that have entries."""

from __future__ import annotations

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import Expr, Register, as_long_as, i64, let, when
from autosparse.backends.cuda.codegen.builder import CudaBuilder, WorkItem
from autosparse.backends.cuda.codegen.threads import ceiling, divided, launch, times
from autosparse.ops.iteration import HEADS, INNER, RESULT
from autosparse.ops.terms import VALUE

_BLOCK = 256


def emit(builder: CudaBuilder) -> None:
    dense, rows, columns = builder.spec.operands[0].name, builder.sizes["rows"], builder.sizes["columns"]

    def cell(name: str, batch: Expr, row: Expr, column: Expr) -> Expr:
        strides = builder.strides[name]
        return batch * strides[HEADS] + row * strides[0] + column * strides[INNER]

    cells = builder.extents[HEADS] * rows * columns
    for block, thread in launch(cells, _BLOCK):
        with when((number := let(block * _BLOCK + i64(thread))) < cells):
            line, column = divided(number, columns)
            builder.dense[RESULT].store(
                builder.dense[dense].load(cell(dense, *divided(line, rows), column)), number
            )
    for unit in builder.units():
        lanes = builder.spec.entry_lanes
        for turn in times(ceiling(unit.count - builder.entry_lane, lanes)):
            slot = let(i64(unit.first + turn * lanes + builder.entry_lane))
            indices = builder.arrays["indices"].array()
            column = let(indices[slot])
            with when(T.if_then_else(slot > i64(unit.first), indices[slot - 1] < column, True)):
                [start] = builder.dense[dense].load(cell(dense, unit.part, unit.home, column))
                total = _plus_duplicates(builder, unit, slot, start)
                builder.dense[RESULT].store([total], cell(RESULT, unit.part, unit.home, column))


def _plus_duplicates(builder: CudaBuilder, unit: WorkItem, first: Expr, start: Expr) -> Expr:
    """The first entry of a cell adds all of them, so that no two lanes write to it."""
    indices, end = builder.arrays["indices"].array(), i64(unit.first + unit.count)
    slot, total = Register("int64", 1, first), Register(builder.spec.accumulator, 1, start)
    entries = builder.arrays["entries"].array() if builder.spec.maps_entries else None
    values = builder.arrays[VALUE.name].array()
    with as_long_as(T.if_then_else(slot.value < end, T.EQ(indices[slot.value], indices[first]), False)):
        total.set(total.value + values.load(slot.value if entries is None else entries[slot.value]))
        slot.set(slot.value + 1)
    return total.value
