"""An operator's terms as vector instructions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from autosparse.codegen.compiler import T
from autosparse.codegen.ir import Expr, constant, let, pick, vector_type
from autosparse.ops.terms import Constant, Term

_TAYLOR_DEGREE = {"float32": 7, "float64": 13}  # below rounding, for arguments up to log(2) / 2
_LOG_2 = (
    0.693145751953125,
    1.42860682030941723212e-6,
)  # in two parts, the first with few enough bits to be exact


class Arithmetic:
    """On vectors of one dtype and length. Its methods have the names of NumPy's."""

    def __init__(self, dtype: str, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        self._integer = f"int{8 * np.dtype(dtype).itemsize}"

    def evaluate(self, term: Term, leaf: Callable[[Any], Expr]) -> Expr:
        """`leaf` gives the operands and sums."""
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
        """2**n * exp(rest), where TVM's would call the C library for each lane. It gives no subnormals."""
        c, limits = self.constant, np.finfo(self.dtype)
        lowest, highest = c((limits.minexp - 1) * math.log(2)), c((limits.maxexp + 0.4) * math.log(2))
        x = let(x)
        x = let(T.Select(lowest > x, lowest, x))  # written so that NaN stays
        x = let(T.Select(highest < x, highest, x))
        n = let(T.nearbyint(x * c(1 / math.log(2))))
        rest = let(let(x - n * c(_LOG_2[0])) - n * c(_LOG_2[1]))
        series = c(2 / math.factorial(_TAYLOR_DEGREE[self.dtype]))
        for power in reversed(range(_TAYLOR_DEGREE[self.dtype])):
            series = let(series * rest + c(2 / math.factorial(power)))
        # The series is doubled, so this is 2**(n - 1). A large addend leaves the integer in the low bits.
        exponent = T.Select(n > c(limits.minexp), n, c(limits.minexp)) + c(2**limits.nmant - limits.minexp)
        bits = self._bits(exponent) << constant(limits.nmant, self._integer, self.lanes)
        return series * T.reinterpret(vector_type(self.dtype, self.lanes), bits)

    def times_complex(self, real: Expr, imaginary: Expr, vector: Expr) -> Expr:
        """A complex number, whose parts fill every lane, times real and imaginary parts in turn."""
        swapped = pick(vector, self.lanes, [lane ^ 1 for lane in range(self.lanes)])
        signs = T.Shuffle(
            [constant(sign, self.dtype) for sign in (-1, 1)] * (self.lanes // 2), list(range(self.lanes))
        )
        return real * vector + imaginary * signs * swapped

    def _compare(self, test: Callable[[Expr, Expr], Expr], a: Expr, b: Expr) -> Expr:
        return T.Select(test(a, b), self.constant(1), self.constant(0))

    def _extreme(self, beats: Callable[[Expr, Expr], Expr], a: Expr, b: Expr) -> Expr:
        """The processor's own gives its second operand if either is NaN. All bits set is a NaN too."""
        a, b = let(a), let(b)
        lost = T.Select(T.isnan(a), *(constant(n, self._integer, self.lanes) for n in (-1, 0)))
        return T.reinterpret(
            vector_type(self.dtype, self.lanes), self._bits(T.Select(beats(a, b), a, b)) | lost
        )

    def _bits(self, value: Expr) -> Expr:
        return T.reinterpret(vector_type(self._integer, self.lanes), value)
