"""Sorting a new matrix's entries by a generated kernel, which a stream of small graphs has time for."""

from functools import partial
from typing import Any

import numpy as np

from autosparse.backends.cpu.modules import load_pass, pool_is_loaded
from autosparse.backends.cpu.passes import Passes
from autosparse.errors import CompileError
from autosparse.hardware.devices import host_cpu
from autosparse.matrix.pattern import Sorted, sort_with_scipy
from autosparse.ops.counting_sort import counting_sort

_has_kernel = True  # unless the cache lacks it and TVM is not installed


def sort_entries(shape: Any, row: np.ndarray, col: np.ndarray) -> Sorted:
    """Sort by the kernel, or by SciPy where loading the runtime or a counter per column would not pay."""
    global _has_kernel
    if _has_kernel and pool_is_loaded() and shape[1] <= 16 * (len(row) + shape[0]):
        try:
            return counting_sort(Passes(partial(load_pass, host_cpu()), 1, 1), shape, row, col)
        except CompileError:
            _has_kernel = False
    return sort_with_scipy(shape, row, col)
