"""A result for each entry, stored in the caller's order."""

from __future__ import annotations

from typing import cast

from autosparse.backends.cuda.codegen.builder import CudaBuilder
from autosparse.backends.cuda.codegen.part import Part
from autosparse.backends.cuda.codegen.walk import batches
from autosparse.ops.formulas import PerEntry


def emit(builder: CudaBuilder) -> None:
    formula = cast(PerEntry, builder.spec.formula)
    for unit in builder.units():
        part = Part(builder, unit)
        for entries in batches(builder, unit):
            if formula.summed:
                results = [[[score]] for score in part.scores(formula.result, entries)]
            else:
                results = [
                    [part.evaluate(formula.result, e, vector) for vector in part.vectors] for e in entries
                ]
            for entry, vectors in zip(entries, results, strict=True):
                for vector, values in zip(part.vectors, vectors, strict=True):
                    part.store(values, entry.number, vector, entry.is_real)
