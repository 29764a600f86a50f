"""Operators that no loop over independent rows can compute. A back end has a routine for each."""

import numpy as np

from autosparse.dtypes import HALVES, is_integer, name_of
from autosparse.ops.formulas import Formula


class Routine(Formula):
    """The formula of an operator with loops and knobs of its own. Its terms only say what it reads."""

    is_routine = True
    takes_complex = True


def computing_dtype(result: np.dtype) -> np.dtype:
    """Return the dtype that a routine works in, for a caller who gets this one."""
    if name_of(result) in HALVES:
        return np.dtype(np.float32)
    return np.dtype(np.int64) if is_integer(result) else result
