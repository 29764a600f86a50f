"""The sum `D + A` of a dense array and a sparse matrix."""

from autosparse.ops.formulas import Scatter
from autosparse.ops.registry import operator
from autosparse.ops.terms import Operand


@operator(Operand("D", "cell"))
def add(D: Operand) -> Scatter:
    return Scatter(D)
