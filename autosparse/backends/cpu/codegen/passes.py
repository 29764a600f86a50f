"""A pass of a structural operator as a CPU kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from autosparse.backends.codegen.compiler import T, function
from autosparse.backends.codegen.ir import Array, i64
from autosparse.backends.codegen.pass_builder import PassBuilder
from autosparse.ops.structural import Kinds


def generate(emit: Callable[..., Any], kinds: Kinds) -> dict[str, Any]:
    def body() -> None:
        task, thread = T.arg("task", T.int64()), T.arg("thread", T.int64())
        arguments = [_argument(f"argument{n}", kind) for n, kind in enumerate(kinds)]
        result = emit(PassBuilder(task, thread), *arguments)
        T.Return(i64(0 if result is None else result))

    return {"task": function("task", body)}


def _argument(name: str, kind: str | None) -> Any:
    return kind and (T.arg(name, T.int64()) if kind == "size" else Array.argument(name, kind))
