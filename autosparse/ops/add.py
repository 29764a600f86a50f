"""`D + A` for a dense D."""

from autosparse.ops.formulas import Scatter
from autosparse.ops.registry import operator
from autosparse.ops.terms import Operand


@operator(Operand("D", "cell"))
def add(D: Operand) -> Scatter:
    return Scatter(D)
