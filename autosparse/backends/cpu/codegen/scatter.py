"""Dense plus sparse: a chunk's rows are copied to the result, and then its entries are added there."""

from __future__ import annotations

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import Array, Expr, branch, let, loop, splat, when
from autosparse.backends.cpu.codegen.builder import CpuBuilder
from autosparse.backends.cpu.codegen.views import rolled_loop
from autosparse.ops.iteration import RESULT


def emit(builder: CpuBuilder) -> None:
    dense = builder.dense[builder.spec.operands[0].name]
    batches, dense_rows, dense_columns = (let(builder.shapes[n]) for n in range(3))
    for batch in loop(batches):
        out = builder.dense[RESULT] + let(batch * builder.rows * builder.columns)
        for row in builder.chunk_rows():
            source = dense + let((batch * dense_rows + T.min(row, dense_rows - 1)) * dense_columns)
            _copy_row(builder, source, out + row * builder.columns, dense_columns > 1)
        for section, _ in builder.sections():
            for row_block in builder.row_blocks(section):
                for run in row_block.runs:
                    for step in run.steps():
                        for entry in builder.entries(row_block, run, step):
                            with when(entry.is_real):
                                cell = out + (entry.row * builder.columns + entry.column)
                                cell.store(cell.load() + builder.values.load(entry.number))


def _copy_row(builder: CpuBuilder, source: Array, target: Array, has_columns: Expr) -> None:
    lanes = builder.spec.lanes
    whole = let(builder.columns // lanes)
    for is_row in branch(has_columns):
        for first, count, size in ((0, whole, lanes), (whole * lanes, builder.columns % lanes, 1)):
            for n in rolled_loop(count):
                at = first + n * size
                target.store(source.load(at, size) if is_row else splat(source.load(), size), at, size)
