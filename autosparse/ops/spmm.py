"""`Y = A @ X` for a dense matrix X."""

from numbers import Integral
from typing import Any

import numpy as np
import scipy.sparse as sp

from autosparse.errors import InputError
from autosparse.ops.base import Entry, Operator
from autosparse.pattern import MAX_SIZE


class Spmm(Operator):
    name = "spmm"
    identity = 0.0

    def message(self, entry: Entry) -> Any:
        return entry.value * entry.at_column

    def combine(self, a: Any, b: Any) -> Any:
        return a + b

    def feature_shape(self, width: int | None) -> tuple[int, ...]:
        if not isinstance(width, Integral) or not 0 <= int(width) <= MAX_SIZE:
            raise InputError(f"spmm needs a width, the dense operand's number of columns; got {width!r}")
        return (int(width),)

    def reference(self, matrix: sp.csr_array, dense: np.ndarray) -> np.ndarray:
        return matrix @ dense
