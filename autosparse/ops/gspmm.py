"""Message passing: each row reduces a message from each of its entries."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from autosparse.errors import InputError, InputTypeError
from autosparse.ops.formulas import Reduction
from autosparse.ops.registry import one_of, operator
from autosparse.ops.terms import COUNT, TOTAL, VALUE, Term, at_column, at_entry, trace

Function = Callable[[Any, Any], Any]

ARITHMETIC: dict[str, Function] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
_MESSAGES: dict[str, Function] = {"copy": lambda x, e: x, **ARITHMETIC}
_REDUCTIONS: dict[str, Function] = {"sum": np.add, "mean": np.add, "max": np.maximum, "min": np.minimum}


def mean(total: Any, count: Any) -> Any:
    return total / np.maximum(count, 1)


@operator(at_column("X"), at_entry("E"))
def gspmm(
    X: Term,
    E: Term = VALUE,
    *,
    message: str | Function = "mul",
    reduce: str | Function = "sum",
    identity: float | None = None,
    empty: float | None = None,
) -> Reduction:
    function = message if callable(message) else _MESSAGES[one_of("message", message, _MESSAGES)]
    term = trace("message", function, X, E)
    if callable(reduce):
        combine = reduce
    elif identity is not None:
        raise InputError(f"identity goes with a function as reduce, got reduce={reduce!r}")
    else:
        combine = _REDUCTIONS[one_of("reduce", reduce, _REDUCTIONS)]
    plain = Reduction(term, combine, identity, mean if reduce == "mean" else lambda total, count: total)
    fill = 0 if empty is None else _number(empty)
    if fill == plain.start.value and (plain.adds or empty is not None):
        return plain
    finish: Function = plain.finish.as_function(TOTAL, COUNT)
    return Reduction(
        term, combine, identity, lambda total, count: np.where(count, finish(total, count), fill)
    )


def _number(empty: Any) -> float:
    """The log and the command line have an infinity as text."""
    with contextlib.suppress(TypeError, ValueError):
        return float(empty)
    raise InputTypeError(f"empty must be a real number, got {empty!r}")
