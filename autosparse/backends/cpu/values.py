"""A matrix's values as a CPU kernel reads them."""

from __future__ import annotations

import numpy as np

from autosparse.backends.base import PackedKernel
from autosparse.backends.cpu.gather import gather, gathers_itself
from autosparse.backends.cpu.passes import packing_passes
from autosparse.dtypes import numpy_dtype
from autosparse.matrix.codings import CODINGS, TABLE_SIZE
from autosparse.matrix.scales import SCALED, Scales, find_scales
from autosparse.ops.terms import VALUE
from autosparse.runtime.arrays import aligned_empty, for_kernel
from autosparse.runtime.values import Values


def scales_of(kernel: PackedKernel, values: Values) -> Scales | None:
    """Return the values as scales, if the config asks for that and they have the trait."""
    pattern, dtype = kernel.workload.pattern, kernel.workload.dtype
    if kernel.plan.config.get("coding") != SCALED or values.is_absent:
        return None
    return find_scales(pattern, values.on_host(pattern.nnz).astype(dtype, copy=False))


def pack_values(kernel: PackedKernel, values: Values) -> dict[str, np.ndarray]:
    """Return the kernel's arguments that depend on the values, by name."""
    workload, spec = kernel.workload, kernel.plan.spec
    if not workload.op.reads_values:
        return {}
    dtype = numpy_dtype(spec.values_dtype)
    array = values.on_host(workload.pattern.nnz, dtype)
    if not spec.packs_values:
        return {VALUE.name: for_kernel(array, dtype)}
    if not spec.coding:
        return _in_slots(kernel, VALUE.name, array, dtype)
    array, unread = array.astype(dtype, copy=False), np.zeros(1, dtype)
    coded, table = CODINGS[spec.coding].encode(array), aligned_empty((TABLE_SIZE,), dtype)
    table.fill(0)
    arguments = {
        VALUE.name: unread,
        "codes": unread,
        "table": table,
        "is_coded": np.array([coded is not None], np.int64),
    }
    if coded is None:
        return arguments | _in_slots(kernel, VALUE.name, array, dtype)
    table[: len(coded.table)] = coded.table
    if coded.codes is None:
        return arguments
    return arguments | _in_slots(kernel, "codes", coded.codes, coded.codes.dtype)


def _in_slots(kernel: PackedKernel, name: str, values: np.ndarray, dtype: np.dtype) -> dict[str, np.ndarray]:
    """Return values or codes in their slots. The transpose's follow, if it is needed and is not the same."""
    entries, mirrors, offset = kernel.layout.entries, kernel.layout.mirror_entries, 0
    values = values.astype(dtype, copy=False)
    if entries is not None:
        passes = packing_passes(kernel.workload)
        if mirrors is not None and not gathers_itself(passes, values, mirrors):
            offset = len(entries)
            entries = np.concatenate([entries, np.where(entries < 0, entries, mirrors[entries])])
        values = gather(passes, values, entries, aligned_empty(entries.shape, dtype))
        if zero := kernel.workload.op.formula.zero:
            values[entries < 0] = zero
    return {name: for_kernel(values, dtype), "mirror_offset": np.array([offset], np.int64)}
