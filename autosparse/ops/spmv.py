"""`y = A @ x` for a dense vector x."""

from autosparse.ops.formulas import Reduction
from autosparse.ops.registry import operator
from autosparse.ops.terms import VALUE, Term, at_column


@operator(at_column("x", scalar=True))
def spmv(x: Term) -> Reduction:
    return Reduction(VALUE * x)
