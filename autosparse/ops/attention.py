"""Scaled dot-product attention, where each row attends to the columns of its entries."""

from numbers import Real

import numpy as np

from autosparse.errors import InputTypeError
from autosparse.ops.formulas import Softmax
from autosparse.ops.registry import operator
from autosparse.ops.terms import Operand, Term, at_column, at_row


@operator(at_row("Q"), at_column("K"), at_column("V"))
def attention(Q: Operand, K: Term, V: Term, *, scale: float | None = None) -> Softmax:
    if not isinstance(scale, Real | None):
        raise InputTypeError(f"scale must be a number, got {type(scale).__name__}")
    return Softmax((Q * K).sum() * (1 / np.sqrt(Q.length) if scale is None else scale), V)
