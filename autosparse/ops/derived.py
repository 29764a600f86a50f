"""Operators for formulas that were derived from others, such as the steps of a backward pass."""

from __future__ import annotations

import functools

from autosparse.ops.formulas import Formula
from autosparse.ops.gsddmm import gsddmm
from autosparse.ops.gspmm import gspmm
from autosparse.ops.registry import Operator, formula_text
from autosparse.ops.softmax import softmax
from autosparse.ops.spmm import spmm
from autosparse.ops.terms import VALUE, Operand

_LETTERS = {"row": "U", "column": "V", "entry": "E", "shared": "S"}
_NAMES = {"reduction": gspmm.name, "per_entry": gsddmm.name, "softmax": softmax.name}


@functools.lru_cache(maxsize=256)
def operator_for(formula: Formula) -> tuple[Operator, list[str]]:
    """Return an operator that computes the formula, and the names of the arrays to pass it, in order.

    It is a built-in one where possible, so that its logged kernels serve. Any other is logged as the
    built-in operator of its kind with a formula of its own, which the cost model and search spaces know.
    """
    renamed, operands = _with_standard_names(formula)
    text = formula_text(renamed)
    op = _built_in().get(text) or Operator(
        _NAMES[formula.kind], renamed, tuple(operands.values()), len(operands), {"formula": text}
    )
    return op, list(operands)


def _with_standard_names(formula: Formula) -> tuple[Formula, dict[str, Operand]]:
    """Return the formula with its operands named by their index, and those operands by their old names."""
    operands = {}
    for index, letter in _LETTERS.items():
        names = [name for name, o in formula.operands.items() if o.index == index and name != VALUE.name]
        for number, name in enumerate(names):
            operands[name] = Operand(f"{letter}{number}", formula.operands[name].index)
    return formula.substitute(*((formula.operands[name], new) for name, new in operands.items())), operands


@functools.cache
def _built_in() -> dict[str, Operator]:
    """Each of these takes its row, column and entry operands in that order."""
    operators = [
        spmm.bind(1),
        gspmm.bind(1, message="copy"),
        gspmm.bind(2),
        gsddmm.bind(2, message="dot"),
        gsddmm.bind(2, message="mul"),
    ]
    return {formula_text(_with_standard_names(op.formula)[0]): op for op in operators}
