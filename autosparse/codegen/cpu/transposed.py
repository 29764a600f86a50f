"""A reduction whose features come first. Each task turns its own band of them, while it is in the cache.

The band of the operand is turned into `packed`, the rows are summed into `staged`, and those are turned
into the result. A last band that is not full is summed whole, and stored as far as it goes.
"""

from __future__ import annotations

from collections.abc import Iterator

from autosparse.codegen.compiler import T
from autosparse.codegen.cpu.task import Task
from autosparse.codegen.cpu.totals import finished
from autosparse.codegen.cpu.views import View, Views, rolled_loop
from autosparse.codegen.ir import Array, Expr, exchange, i64, let
from autosparse.frame import INNER, RESULT
from autosparse.schedule.cpu.plan import PANEL_COLUMNS

_SIDE = 8  # of a square that is turned in registers; more rows than that collide in the L1 cache


def staged_views(task: Task) -> Views:
    band = task.spec.band
    views = {
        o.name: View(task.own["packed"], band, (0, 0, 1))
        if o.index == "column"
        else View(task.dense[o.name], 1, (0, 0, 0))
        for o in task.spec.operands
    }
    staged = View(task.own["staged"] + let(-band * task.first_row), band, (0, 0, 1))
    return Views((1, 1, band), views | {RESULT: staged})


def pack(task: Task, section: Array) -> None:
    [name] = (operand.name for operand in task.spec.operands if operand.index == "column")
    source = task.dense[name] + let(task.first_feature * task.columns + task.first_column(section))
    target, band = task.own["packed"], task.spec.band
    for feature, column, side in _squares(task, let(task.own["sizes"][PANEL_COLUMNS])):
        lines = _turned([source.load((feature + n) * task.columns + column, side) for n in range(side)])
        for n, line in enumerate(lines):
            target.store(line, (column + n) * band + feature, side)


def write_result(task: Task, views: Views) -> None:
    target = task.dense[RESULT] + let(task.first_feature * task.rows + task.first_row)
    for feature, row, side in _squares(task, task.row_count):
        piece, rows = views.vector(INNER, feature, side), [task.first_row + row + n for n in range(side)]
        lines = _turned([finished(task, piece, each, piece.load(RESULT, each)) for each in rows])
        for n, line in enumerate(lines):
            target.store(line, (feature + n) * task.rows + row, side)


def _squares(task: Task, length: Expr) -> Iterator[tuple[Expr, Expr, int]]:
    """Cover the band's features by `length` rows or columns. The edges are squares of one."""
    side = min(_SIDE, task.spec.lanes)
    features = let(T.min(task.shapes[0] - task.first_feature, i64(task.spec.band)))
    for block in rolled_loop(features // side):
        for square in rolled_loop(length // side):
            yield block * side, square * side, side
        for rest in rolled_loop(length % side * side):
            yield block * side + rest % side, length // side * side + rest // side, 1
    for rest in rolled_loop(features % side):
        for place in rolled_loop(length):
            yield features // side * side + rest, place, 1


def _turned(lines: list[Expr]) -> list[Expr]:
    side = block = len(lines)
    lines = list(map(let, lines))
    while block > 1:
        half = block // 2
        for n in (n for n in range(side) if n % block < half):
            lines[n], lines[n + half] = map(let, exchange(lines[n], lines[n + half], side, block))
        block = half
    return lines
