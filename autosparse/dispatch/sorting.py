"""Sorting a new matrix's entries by a generated kernel, which a stream of small graphs has time for."""

import contextlib
from typing import Any

import numpy as np

from autosparse.backends.cpu.modules import pool_is_loaded
from autosparse.backends.cpu.passes import optional_passes
from autosparse.errors import CompileError
from autosparse.matrix.pattern import Sorted, sort_with_scipy
from autosparse.ops.counting_sort import counting_sort


def sort_entries(shape: Any, row: np.ndarray, col: np.ndarray) -> Sorted:
    """Sort by the kernel, or by SciPy where loading the runtime or a counter per column would not pay."""
    if pool_is_loaded() and shape[1] <= 16 * (len(row) + shape[0]):
        with contextlib.suppress(CompileError):
            return counting_sort(optional_passes(1), shape, row, col)
    return sort_with_scipy(shape, row, col)
