"""A pruned linear layer: `X @ A.T + bias`, with an optional ReLU."""

from typing import Any

import numpy as np

from autosparse.errors import InputTypeError
from autosparse.ops.formulas import TransposedReduction
from autosparse.ops.registry import operator
from autosparse.ops.terms import VALUE, Term, at_column, at_row


@operator(at_column("X"), at_row("bias", scalar=True))
def linear(X: Term, bias: Term | None = None, *, relu: bool = False) -> TransposedReduction:
    if not isinstance(relu, bool | np.bool_):
        raise InputTypeError(f"relu must be true or false, got {relu!r}")

    def finish(total: Any, count: Any) -> Any:
        biased = total if bias is None else total + bias
        return np.maximum(biased, 0) if relu else biased

    return TransposedReduction(VALUE * X, finish=finish)
