"""Sorting a new matrix's entries by a generated kernel, which a stream of small graphs has time for."""

from functools import partial
from typing import Any

import numpy as np

from autosparse.backends.cpu.modules import load_pass, pool_is_loaded
from autosparse.backends.cpu.passes import Passes
from autosparse.hardware.devices import host_cpu
from autosparse.matrix.pattern import Sorted, sort_with_scipy
from autosparse.ops.counting_sort import counting_sort


def sort_entries(shape: Any, row: np.ndarray, col: np.ndarray) -> Sorted:
    """SciPy sorts where loading the runtime, or a counter for every column, would not pay."""
    if not pool_is_loaded() or shape[1] > 16 * (len(row) + shape[0]):
        return sort_with_scipy(shape, row, col)
    return counting_sort(Passes(partial(load_pass, host_cpu()), 1, 1), shape, row, col)
