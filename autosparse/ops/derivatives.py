"""The derivative of each function that a term can hold, and reverse-mode differentiation of terms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from autosparse.ops.terms import Constant, Term, as_term

Rule = Callable[..., tuple[Any, ...]]


def _times(a: Any, b: Any) -> Term:
    """Multiply, and leave out a factor of one, so that a product's gradient is a plain product again."""
    if repr(a) == "1":
        return as_term(b)
    return as_term(a) if repr(b) == "1" else a * b


def _extreme(beats: np.ufunc) -> Rule:
    """Return the rule of `maximum` or `minimum`.

    As in torch, two arguments that tie share the gradient, and a ReLU has none at zero.
    """

    def rule(g: Any, y: Any, a: Any, b: Any) -> tuple[Any, ...]:
        if isinstance(a, Constant):
            return None, np.where(beats(y, a), g, 0)
        if isinstance(b, Constant):
            return np.where(beats(y, b), g, 0), None
        tied = np.where(a == b, 0.5 * g, 0)
        return np.where(beats(a, b), g, tied), np.where(beats(b, a), g, tied)

    return rule


def _power(g: Any, y: Any, base: Any, exponent: Any) -> tuple[Any, ...]:
    lower = exponent.value - 1 if isinstance(exponent, Constant) else exponent - 1
    by_base = np.where(exponent == 0, 0, g * exponent * base**lower)
    return by_base, np.where(base == 0, 0, g * y * np.log(base))


def _exp(g: Any, y: Any, a: Any) -> tuple[Any, ...]:
    """Inside a sigmoid, `y` overflows where its gradient is zero. Their product must not be NaN."""
    return (np.where((y == np.inf) * (g == 0), 0, g * y),)


def _step(g: Any, y: Any, a: Any, b: Any) -> tuple[Any, ...]:
    return None, None


# Each rule takes the gradient `g` of the function's result `y`, that result, and the function's arguments.
# It returns the gradient of each argument, or None where that is zero.
DERIVATIVES: dict[str, Rule] = {
    "add": lambda g, y, a, b: (g, g),
    "subtract": lambda g, y, a, b: (g, -g),
    "multiply": lambda g, y, a, b: (_times(g, b), _times(g, a)),
    "divide": lambda g, y, a, b: (g / b, -g * a / b / b),
    "power": _power,
    "negative": lambda g, y, a: (-g,),
    "absolute": lambda g, y, a: (np.where(a > 0, g, np.where(a < 0, -g, 0)),),
    "exp": _exp,
    "log": lambda g, y, a: (g / a,),
    "sqrt": lambda g, y, a: (0.5 * g / y,),
    "tanh": lambda g, y, a: (g * (1 - y * y),),
    "maximum": _extreme(np.greater),
    "minimum": _extreme(np.less),
    "where": lambda g, y, test, a, b: (None, np.where(test, g, 0), np.where(test, 0, g)),
    "less": _step,
    "less_equal": _step,
    "equal": _step,
}


def adjoints(term: Term, gradient: Any) -> list[tuple[Any, Term]]:
    """Given the gradient of a term, return each operand and sum in it with the gradient of that.

    >>> from autosparse.ops.terms import at_column, at_row
    >>> adjoints(np.log(at_column("x")), at_row("g"))
    [(x[column], divide(g[row], x[column]))]
    """
    pending = {repr(term): as_term(gradient)}
    parts = {repr(part): part for part in term.parts()}
    leaves = []
    for text in sorted(parts, key=len, reverse=True):  # a term's text is longer than that of its arguments
        part = parts[text]
        if text not in pending or part.function in ("constant", "length"):
            continue
        if part.function in ("operand", "sum"):
            leaves.append((part, pending[text]))
            continue
        shares = DERIVATIVES[part.function](pending[text], part, *part.args)
        for argument, share in zip(map(repr, part.args), shares, strict=True):
            if share is not None:
                pending[argument] = pending[argument] + share if argument in pending else share
    return leaves
