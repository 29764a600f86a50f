"""The arithmetic that a CPU's vectors need code of their own for."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from autosparse.backends.codegen import arithmetic
from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import Expr, constant, let, pick, vector_type

_TAYLOR_DEGREE = {"float32": 7, "float64": 13}  # below rounding, for arguments up to log(2) / 2
# In two parts, the first with so few bits that its products are exact.
_LOG_2 = (0.693145751953125, 1.42860682030941723212e-6)


class Arithmetic(arithmetic.Arithmetic):
    @property
    def _integer(self) -> str:
        return f"int{8 * np.dtype(self.dtype).itemsize}"

    def exp(self, x: Expr) -> Expr:
        """Emit exp as 2**n * exp(rest), without subnormals. TVM's would call the C library for each lane."""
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
        """Multiply a vector of interleaved complex numbers by one whose parts are broadcast to every lane."""
        swapped = pick(vector, self.lanes, [lane ^ 1 for lane in range(self.lanes)])
        signs = T.Shuffle(
            [constant(sign, self.dtype) for sign in (-1, 1)] * (self.lanes // 2), list(range(self.lanes))
        )
        return real * vector + imaginary * signs * swapped

    def _extreme(self, beats: Callable[[Expr, Expr], Expr], a: Expr, b: Expr) -> Expr:
        """Return the operand that beats the other, or NaN if either is NaN.

        The processor's instruction gives its second operand if either is NaN, so a NaN in the first sets all
        bits of the result, which is a NaN too.
        """
        a, b = let(a), let(b)
        lost = T.Select(T.isnan(a), *(constant(n, self._integer, self.lanes) for n in (-1, 0)))
        return T.reinterpret(
            vector_type(self.dtype, self.lanes), self._bits(T.Select(beats(a, b), a, b)) | lost
        )

    def _bits(self, value: Expr) -> Expr:
        return T.reinterpret(vector_type(self._integer, self.lanes), value)
