"""The solution of `T @ x = b`, where T is one triangle of A. Entries outside it are not read."""

import numpy as np

from autosparse.errors import InputTypeError
from autosparse.ops.registry import operator
from autosparse.ops.routines import Routine
from autosparse.ops.terms import VALUE, Operand, at_row


@operator(at_row("b"))
def solve_triangular(b: Operand, *, lower: bool = True, unit_diagonal: bool = False) -> Routine:
    for name, flag in {"lower": lower, "unit_diagonal": unit_diagonal}.items():
        if not isinstance(flag, bool | np.bool_):
            raise InputTypeError(f"{name} must be True or False, got {flag!r}")
    return TriangularSolve(b)


class TriangularSolve(Routine):
    kind = space = "solve_triangular"
    solves_rows_in_turn = True

    def __init__(self, b: Operand) -> None:
        self.quotient, self.spread = b / VALUE, frozenset([b.name])
