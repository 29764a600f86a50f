"""A result for each entry, stored in the caller's order."""

from __future__ import annotations

from typing import cast

from autosparse.codegen.cpu import scores
from autosparse.codegen.cpu.task import Task
from autosparse.codegen.cpu.unit import Run, Unit
from autosparse.codegen.cpu.views import Views, vector_pieces
from autosparse.codegen.ir import pick, when
from autosparse.frame import RESULT
from autosparse.ops.formulas import PerEntry
from autosparse.ops.terms import Term

_VECTORS = 4  # in each pass of the loop over features


def emit(task: Task) -> None:
    formula = cast(PerEntry, task.spec.formula)
    for views in task.views():
        for section, _ in task.sections():
            panel = task.from_panel(views, section)
            for unit in task.units(section):
                for run in unit.runs:
                    (_summing if formula.summed else _featurewise)(task, formula.result, unit, run, panel)


def _featurewise(task: Task, term: Term, unit: Unit, run: Run, views: Views) -> None:
    for step in run.steps():
        for entry in task.entries(unit, run, step):
            with when(entry.is_real):
                for pieces in views.tiles(_VECTORS * task.spec.lanes, task.spec.lanes):
                    for piece in pieces:
                        piece.store(RESULT, entry.number, task.evaluate(term, piece, entry))


def _summing(task: Task, term: Term, unit: Unit, run: Run, views: Views) -> None:
    spec = task.spec
    for heads in views.head_blocks(views.heads_in(spec.lanes)):
        for size, steps in run.phases(max(1, spec.unroll // len(heads))):
            for step in steps:
                for n in range(size if spec.prefetch else 0):
                    scores.prefetch(task, term, run, step + n, heads)
                entries = [entry for n in range(size) for entry in task.entries(unit, run, step + n)]
                _store_scores(task, term, [(entry, head) for entry in entries for head in heads])


def _store_scores(task: Task, term: Term, lanes: list[scores.Lane]) -> None:
    """Lane by lane: LLVM joins the stores that are side by side."""
    for start, count in vector_pieces(len(lanes), task.spec.lanes):
        vector = scores.scores(task, term, lanes[start : start + count])
        for n, (entry, head) in enumerate(lanes[start : start + count]):
            with when(entry.is_real):
                head.store(RESULT, entry.number, pick(vector, count, [n]))
