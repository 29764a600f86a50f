"""A pass of a structural operator as a CPU kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from autosparse.codegen import ir
from autosparse.codegen.compiler import T, function
from autosparse.codegen.ir import Array, Expr, Register, i64
from autosparse.runtime.passes import Kinds


def generate(emit: Callable[..., Any], kinds: Kinds) -> dict[str, Any]:
    def body() -> None:
        task, _ = T.arg("task", T.int64()), T.arg("thread", T.int64())
        arguments = [_argument(f"argument{n}", kind) for n, kind in enumerate(kinds)]
        result = emit(_Builder(task), *arguments)
        T.Return(i64(0 if result is None else result))

    return {"task": function("task", body)}


def _argument(name: str, kind: str | None) -> Any:
    return kind and (T.arg(name, T.int64()) if kind == "size" else Array.argument(name, kind))


class _Variable(Register):
    def set(self, value: Expr) -> None:
        super().set(i64(value))


class _Builder:
    let, when = staticmethod(ir.let), staticmethod(ir.when)

    def __init__(self, task: Expr) -> None:
        self.task = task

    def range(self, start: Expr, stop: Expr) -> Iterator[Expr]:
        first = ir.let(start)
        for n in ir.loop(ir.let(stop - first)):
            yield first + n

    def variable(self, start: Expr) -> _Variable:
        return _Variable("int64", 1, start)

    def maximum(self, a: Expr, b: Expr) -> Expr:
        return T.max(i64(a), i64(b))

    def minimum(self, a: Expr, b: Expr) -> Expr:
        return T.min(i64(a), i64(b))
