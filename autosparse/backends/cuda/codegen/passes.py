"""A pass of a structural operator as a CUDA kernel, with a thread for each task."""

from __future__ import annotations

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import Expr, i64, let, when
from autosparse.backends.codegen.pass_builder import PassBuilder
from autosparse.backends.cuda.codegen.memory import Pointer
from autosparse.backends.cuda.codegen.threads import launch
from autosparse.backends.cuda.plan import PassSpec

_BLOCK = 64


def emit(spec: PassSpec) -> None:
    """It takes the number of tasks, the int64 that their results are or-ed into, and the pass's arguments."""
    tasks, results = T.arg("tasks", T.int64()), Pointer.argument("results", "int64")
    arguments = [
        kind and (T.arg(f"size{n}", T.int64()) if kind == "size" else Pointer.argument(f"array{n}", kind))
        for n, kind in enumerate(spec.kinds)
    ]
    for block, thread in launch(tasks, _BLOCK):
        with when((task := let(block * _BLOCK + i64(thread))) < tasks):
            result = spec.function(
                PassBuilder(task), *(a.array() if isinstance(a, Pointer) else a for a in arguments)
            )
            if result is not None:
                _or_into(results, let(i64(result)))


def _or_into(results: Pointer, result: Expr) -> None:
    halves = Pointer(results.address, "int32").array()  # CUDA's 64-bit atomics take another type than TVM's
    with when(T.NE(result, i64(0))):
        for n in range(2):
            T.evaluate(
                T.call_extern("int32", "atomicOr", halves.address(n), T.cast(result >> 32 * n, "int32"))
            )
