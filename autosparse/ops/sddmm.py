"""`A * (U @ V.T)`, computed only where A has entries."""

from autosparse.ops.formulas import PerEntry
from autosparse.ops.registry import operator
from autosparse.ops.terms import VALUE, Term, at_column, at_row


@operator(at_row("U"), at_column("V"))
def sddmm(U: Term, V: Term) -> PerEntry:
    return PerEntry(VALUE * (U * V).sum(), sparse=True)
