"""Dense plus sparse: one launch copies the dense operand, and the next writes the cells that have entries."""

from __future__ import annotations

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import Expr, Register, as_long_as, i64, let, when
from autosparse.backends.cuda.codegen.builder import CudaBuilder, WorkItem
from autosparse.backends.cuda.codegen.threads import ceil_divide, divide_with_remainder, repeat
from autosparse.ops.iteration import HEADS, INNER, RESULT
from autosparse.ops.terms import VALUE

_BLOCK = 256


def emit(builder: CudaBuilder) -> None:
    dense, rows, columns = builder.spec.operands[0].name, builder.sizes["rows"], builder.sizes["columns"]

    def cell(name: str, batch: Expr, row: Expr, column: Expr) -> Expr:
        strides = builder.strides[name]
        return batch * strides[HEADS] + row * strides[0] + column * strides[INNER]

    cells = builder.extents[HEADS] * rows * columns
    for block, thread in builder.launches.launch("cells", _BLOCK):
        with when((number := let(block * _BLOCK + i64(thread))) < cells):
            line, column = divide_with_remainder(number, columns)
            builder.dense[RESULT].store(
                builder.dense[dense].load(cell(dense, *divide_with_remainder(line, rows), column)), number
            )
    for item in builder.work_items():
        lanes = builder.spec.entry_lanes
        for iteration in repeat(ceil_divide(item.count - builder.entry_lane, lanes)):
            slot = let(i64(item.first + iteration * lanes + builder.entry_lane))
            indices = builder.arrays["indices"].array()
            column = let(indices[slot])
            with when(T.if_then_else(slot > i64(item.first), indices[slot - 1] < column, True)):
                [start] = builder.dense[dense].load(cell(dense, item.feature_tile, item.first_row, column))
                total = _plus_duplicates(builder, item, slot, start)
                builder.dense[RESULT].store([total], cell(RESULT, item.feature_tile, item.first_row, column))


def _plus_duplicates(builder: CudaBuilder, item: WorkItem, first: Expr, start: Expr) -> Expr:
    """Add all entries of a cell. Only the lane of its first entry does, so no two lanes write to it."""
    indices, end = builder.arrays["indices"].array(), i64(item.first + item.count)
    slot, total = Register("int64", 1, first), Register(builder.spec.accumulator, 1, start)
    entries = builder.arrays["entries"].array() if builder.spec.maps_entries else None
    values = builder.arrays[VALUE.name].array()
    with as_long_as(T.if_then_else(slot.value < end, T.EQ(indices[slot.value], indices[first]), False)):
        total.set(total.value + values.load(slot.value if entries is None else entries[slot.value]))
        slot.set(slot.value + 1)
    return total.value
