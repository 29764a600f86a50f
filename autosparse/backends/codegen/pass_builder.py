"""The builder that the passes of a structural operator speak to, on any target."""

from __future__ import annotations

from collections.abc import Iterator

from autosparse.backends.codegen import ir
from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import Expr, Register, i64


class _Variable(Register):
    def set(self, value: Expr) -> None:
        super().set(i64(value))


class PassBuilder:
    let, when, as_long_as = staticmethod(ir.let), staticmethod(ir.when), staticmethod(ir.as_long_as)

    def __init__(self, task: Expr, thread: Expr = None) -> None:
        self.task, self.thread = task, thread

    def range(self, start: Expr, stop: Expr) -> Iterator[Expr]:
        first = ir.let(start)
        for n in ir.loop(ir.let(stop - first)):
            yield first + n

    def variable(self, start: Expr) -> _Variable:
        return _Variable("int64", 1, start)

    def local_array(self, size: int) -> ir.Array:
        return ir.Array.local("int64", size)

    def select(self, condition: Expr, a: Expr, b: Expr) -> Expr:
        return T.Select(condition, i64(a), i64(b))

    def is_within(self, number: Expr, size: Expr) -> Expr:
        return T.cast(i64(number), "uint64") < T.cast(i64(size), "uint64")

    def maximum(self, a: Expr, b: Expr) -> Expr:
        return T.max(i64(a), i64(b))

    def sqrt(self, number: Expr) -> Expr:
        return T.sqrt(number)

    def minimum(self, a: Expr, b: Expr) -> Expr:
        return T.min(i64(a), i64(b))
