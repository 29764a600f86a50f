"""An operator's terms as instructions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import Expr, constant, let
from autosparse.ops.terms import Constant, Term


class Arithmetic:
    """Emits arithmetic on vectors of one dtype and length. Its functions have the names of NumPy's."""

    def __init__(self, dtype: str, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes

    def evaluate(self, term: Term, leaf: Callable[[Any], Expr]) -> Expr:
        """Emit a term, calling `leaf` for its operands and sums."""
        functions: dict[str, Callable[..., Expr]] = {
            "add": operator.add,
            "subtract": operator.sub,
            "multiply": operator.mul,
            "divide": operator.truediv,
            "negative": lambda a: a * self.constant(-1),
            "absolute": T.abs,
            "log": T.log,
            "sqrt": T.sqrt,
            "tanh": T.tanh,
            "power": T.pow,
            "less": partial(self._compare, operator.lt),
            "less_equal": partial(self._compare, operator.le),
            "equal": partial(self._compare, T.EQ),
            "where": lambda test, a, b: T.Select(T.EQ(test, self.constant(0)), b, a),
            "maximum": partial(self._extreme, operator.gt),
            "minimum": partial(self._extreme, operator.lt),
            "exp": self.exp,
        }
        return term.evaluate(
            lambda t: self.constant(t.value) if isinstance(t, Constant) else leaf(t), functions
        )

    def constant(self, value: float) -> Expr:
        largest = float(np.finfo(self.dtype).max) if "float" in self.dtype else math.inf
        return constant(value * math.inf if abs(value) > largest else value, self.dtype, self.lanes)

    def exp(self, x: Expr) -> Expr:
        return T.exp(x)

    def _compare(self, test: Callable[[Expr, Expr], Expr], a: Expr, b: Expr) -> Expr:
        return T.Select(test(a, b), self.constant(1), self.constant(0))

    def _extreme(self, beats: Callable[[Expr, Expr], Expr], a: Expr, b: Expr) -> Expr:
        """Return the operand that beats the other, or NaN if either is NaN."""
        a, b = let(a), let(b)
        return T.Select(T.Or(T.isnan(a), beats(a, b)), a, b)
