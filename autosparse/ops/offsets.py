"""Converting sorted segment ids to CSR row pointers, with one task for each entry and one more."""

from typing import Any

from autosparse.ops.structural import PassBuilder


def find_offsets(
    k: PassBuilder, rows: Any, cols: Any, count: Any, ids: Any, indices: Any, *result: Any
) -> Any:
    """Write the row pointers and 32-bit indices. Return 1 if an id or an index is out of place."""
    indptr, short_indices = result
    faults = k.variable(0)
    before, here = k.variable(-1), k.variable(rows)
    with k.when(k.task > 0):
        before.set(ids[k.task - 1])
    with k.when(k.task < count):
        here.set(ids[k.task])
        short_indices[k.task] = index = k.let(indices[k.task])
        for fault in (
            here.value < before.value,
            here.value < 0,
            here.value >= rows,
            index < 0,
            index >= cols,
        ):
            with k.when(fault):
                faults.set(1)
    first, last = (k.maximum(k.minimum(end.value, rows), -1) + 1 for end in (before, here))
    for row in k.range(first, last):
        indptr[row] = k.task
    return faults.value
