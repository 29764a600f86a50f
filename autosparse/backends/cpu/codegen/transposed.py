"""A reduction whose features come first. Each task transposes its band of them while it is in the cache.

The band of the operand is transposed into `packed`, the rows are summed into `staged`, and those are
transposed into the result. A last band that is not full is summed whole, and stored as far as it goes.
"""

from __future__ import annotations

from collections.abc import Iterator

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import Array, Expr, i64, let, transposed
from autosparse.backends.cpu.codegen.accumulators import finished
from autosparse.backends.cpu.codegen.builder import CpuBuilder
from autosparse.backends.cpu.codegen.views import View, Views, rolled_loop
from autosparse.backends.cpu.plan import PANEL_COLUMNS
from autosparse.ops.iteration import INNER, RESULT

_SIDE = 8  # of a square that is transposed in registers; more rows collide in the L1 cache


def staged_views(builder: CpuBuilder) -> Views:
    band = builder.spec.band
    views = {
        o.name: View(builder.own["packed"], band, (0, 0, 1))
        if o.index == "column"
        else View(builder.dense[o.name], 1, (0, 0, 0))
        for o in builder.spec.operands
    }
    staged = View(builder.own["staged"] + let(-band * builder.first_row), band, (0, 0, 1))
    return Views((1, 1, band), views | {RESULT: staged})


def pack(builder: CpuBuilder, section: Array) -> None:
    [name] = (operand.name for operand in builder.spec.operands if operand.index == "column")
    source = builder.dense[name] + let(
        builder.first_feature * builder.columns + builder.first_column(section)
    )
    target, band = builder.own["packed"], builder.spec.band
    for feature, column, side in _squares(builder, let(builder.own["sizes"][PANEL_COLUMNS])):
        lines = transposed([source.load((feature + n) * builder.columns + column, side) for n in range(side)])
        for n, line in enumerate(lines):
            target.store(line, (column + n) * band + feature, side)


def write_result(builder: CpuBuilder, views: Views) -> None:
    target = builder.dense[RESULT] + let(builder.first_feature * builder.rows + builder.first_row)
    for feature, row, side in _squares(builder, builder.row_count):
        piece, rows = views.vector(INNER, feature, side), [builder.first_row + row + n for n in range(side)]
        lines = transposed([finished(builder, piece, each, piece.load(RESULT, each)) for each in rows])
        for n, line in enumerate(lines):
            target.store(line, (feature + n) * builder.rows + row, side)


def _squares(builder: CpuBuilder, length: Expr) -> Iterator[tuple[Expr, Expr, int]]:
    """Loop over squares that cover the band by `length` rows or columns. Those at the edges have side 1."""
    side = min(_SIDE, builder.spec.lanes)
    features = let(T.min(builder.shapes[0] - builder.first_feature, i64(builder.spec.band)))
    for block in rolled_loop(features // side):
        for square in rolled_loop(length // side):
            yield block * side, square * side, side
        for rest in rolled_loop(length % side * side):
            yield block * side + rest % side, length // side * side + rest // side, 1
    for rest in rolled_loop(features % side):
        for place in rolled_loop(length):
            yield features // side * side + rest, place, 1
