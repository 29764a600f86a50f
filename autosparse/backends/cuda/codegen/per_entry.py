"""A result for each entry, stored in the caller's order."""

from __future__ import annotations

from typing import cast

from autosparse.backends.cuda.codegen.builder import CudaBuilder
from autosparse.backends.cuda.codegen.feature_tile import FeatureTile
from autosparse.backends.cuda.codegen.walk import batches
from autosparse.ops.formulas import PerEntry


def emit(builder: CudaBuilder) -> None:
    formula = cast(PerEntry, builder.spec.formula)
    for item in builder.work_items():
        tile = FeatureTile(builder, item)
        for entries in batches(builder, item):
            if formula.summed:
                results = [[[score]] for score in tile.scores(formula.result, entries)]
            else:
                results = [
                    [tile.evaluate(formula.result, e, vector) for vector in tile.vectors] for e in entries
                ]
            for entry, vectors in zip(entries, results, strict=True):
                for vector, values in zip(tile.vectors, vectors, strict=True):
                    tile.store(values, entry.number, vector, entry.is_real)
