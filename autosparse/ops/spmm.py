"""`Y = A @ X` for a dense matrix X."""

from autosparse.ops.formulas import Reduction
from autosparse.ops.registry import operator
from autosparse.ops.terms import VALUE, Term, at_column


@operator(at_column("X"))
def spmm(X: Term) -> Reduction:
    return Reduction(VALUE * X)
