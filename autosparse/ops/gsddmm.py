"""Generalized SDDMM: a message for each entry, from the features of its row and of its column."""

from autosparse.ops.formulas import PerEntry
from autosparse.ops.gspmm import ARITHMETIC, Function
from autosparse.ops.registry import one_of, operator
from autosparse.ops.terms import Term, at_column, at_row, trace

_MESSAGES: dict[str, Function] = {**ARITHMETIC, "dot": lambda u, v: (u * v).sum()}


@operator(at_row("U"), at_column("V"))
def gsddmm(U: Term, V: Term, *, message: str | Function = "add") -> PerEntry:
    function = message if callable(message) else _MESSAGES[one_of("message", message, _MESSAGES)]
    return PerEntry(trace("message", function, U, V))
