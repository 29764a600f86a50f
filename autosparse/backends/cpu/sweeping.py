"""Deciding whether SpMV's workers should read its vector in order before they gather from it.

A vector that has just been written is in the caller's cache alone. Scattered loads would fetch its lines
from there a few at a time, which between two chiplets can take as long as the product. In order, they stream.
"""

import numpy as np

from autosparse.backends.base import PackedKernel
from autosparse.runtime.arrays import CACHE_LINE

_ENTRIES_PER_LINE = 16  # of each thread, so that a needless sweep costs it only a few percent
_SAMPLES, _PARTS = 256, 16  # of a thread's entries, and of the vector
_MOST_PARTS = 12


def bytes_to_sweep(kernel: PackedKernel) -> int:
    """Return the vector's size if it stays in an L2 cache and each thread reads most of it, or else 0."""
    pattern, spec, threads = kernel.workload.pattern, kernel.plan.spec, kernel.plan.config["threads"]
    if threads == 1 or not spec.vector_operand or spec.format.by_columns:
        return 0
    size, entries = pattern.shape[1] * spec.itemsize, pattern.nnz // threads
    if size > spec.device.l2 * 1024 // 2 or entries < max(_SAMPLES, _ENTRIES_PER_LINE * size // CACHE_LINE):
        return 0
    columns = pattern.indices[-entries :: entries // _SAMPLES]  # of the last thread
    return size if np.count_nonzero(np.bincount(columns * _PARTS // pattern.shape[1])) >= _MOST_PARTS else 0
