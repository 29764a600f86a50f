"""Message passing: each row reduces a message from each of its entries."""

from collections.abc import Callable
from typing import Any

import numpy as np

from autosparse.errors import InputError
from autosparse.ops.formulas import Reduction
from autosparse.ops.registry import one_of, operator
from autosparse.ops.terms import VALUE, Term, at_column, at_entry, trace

Function = Callable[[Any, Any], Any]

ARITHMETIC: dict[str, Function] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
_MESSAGES: dict[str, Function] = {"copy": lambda x, e: x, **ARITHMETIC}


def mean(total: Any, count: Any) -> Any:
    return total / np.maximum(count, 1)


def zero_if_empty(total: Any, count: Any) -> Any:
    return np.where(count, total, 0)


@operator(at_column("X"), at_entry("E"))
def gspmm(
    X: Term,
    E: Term = VALUE,
    *,
    message: str | Function = "mul",
    reduce: str | Function = "sum",
    identity: float | None = None,
) -> Reduction:
    function = message if callable(message) else _MESSAGES[one_of("message", message, _MESSAGES)]
    term = trace("message", function, X, E)
    if callable(reduce):
        reduction = Reduction(term, reduce, identity, zero_if_empty)
        return Reduction(term) if reduction.adds else reduction
    if identity is not None:
        raise InputError(f"identity goes with a function as reduce, got reduce={reduce!r}")
    if one_of("reduce", reduce, ("sum", "mean", "max", "min")) in ("max", "min"):
        return Reduction(term, np.maximum if reduce == "max" else np.minimum, finish=zero_if_empty)
    return Reduction(term, finish=mean) if reduce == "mean" else Reduction(term)
