"""A result for each entry, stored in the caller's order."""

from __future__ import annotations

from typing import cast

from autosparse.codegen.cuda.part import Part
from autosparse.codegen.cuda.task import Task
from autosparse.codegen.cuda.walk import batches
from autosparse.ops.formulas import PerEntry


def emit(task: Task) -> None:
    formula = cast(PerEntry, task.spec.formula)
    for unit in task.units():
        part = Part(task, unit)
        for entries in batches(task, unit):
            if formula.summed:
                results = [[[score]] for score in part.scores(formula.result, entries)]
            else:
                results = [
                    [part.evaluate(formula.result, e, vector) for vector in part.vectors] for e in entries
                ]
            for entry, vectors in zip(entries, results, strict=True):
                for vector, values in zip(part.vectors, vectors, strict=True):
                    part.store(values, entry.number, vector, entry.is_real)
