"""A matrix's values as a CPU kernel reads them."""

from __future__ import annotations

import numpy as np

from autosparse.backends.base import PackedKernel
from autosparse.dtypes import numpy_dtype
from autosparse.formats.base import fill_slots
from autosparse.matrix.codings import CODINGS, TABLE_SIZE
from autosparse.ops.terms import VALUE
from autosparse.runtime.arrays import aligned_empty, for_kernel
from autosparse.runtime.values import Values


def pack_values(kernel: PackedKernel, values: Values) -> dict[str, np.ndarray]:
    """Return the kernel's arguments that depend on the values, by name."""
    workload, spec, entries = kernel.workload, kernel.plan.spec, kernel.layout.entries
    if not workload.op.reads_values:
        return {}
    dtype = numpy_dtype(spec.values_dtype)
    array = values.on_host(workload.pattern.nnz, dtype)

    def in_slots(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
        return for_kernel(fill_slots(entries, array, dtype, aligned_empty), dtype)

    if not spec.coding:
        return {VALUE.name: in_slots(array, dtype) if spec.packs_values else for_kernel(array, dtype)}
    array = array.astype(dtype, copy=False)
    coded, table = CODINGS[spec.coding].encode(array), aligned_empty((TABLE_SIZE,), dtype)
    table.fill(0)
    unread = np.zeros(1, dtype)
    arguments = {
        VALUE.name: unread,
        "codes": unread,
        "table": table,
        "is_coded": np.array([bool(coded)], "int64"),
    }
    if coded is None:
        return arguments | {VALUE.name: in_slots(array, dtype)}
    table[: len(coded.table)] = coded.table
    if coded.codes is not None:
        arguments["codes"] = in_slots(coded.codes, coded.codes.dtype)
    return arguments
