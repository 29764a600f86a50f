"""`C = A @ B` for a sparse B. C has an entry wherever two entries meet, even if its value is zero."""

from typing import Any

from autosparse.ops.registry import operator
from autosparse.ops.routines import Routine
from autosparse.ops.terms import VALUE


@operator()
def spgemm(B: Any = None) -> Routine:
    return SparseProduct()


class SparseProduct(Routine):
    kind = space = "spgemm"
    has_second_matrix = True

    def __init__(self) -> None:
        self.factor = VALUE
