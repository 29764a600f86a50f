"""A pass of a structural operator as a CUDA kernel, with a thread for each task."""

from __future__ import annotations

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import Expr, i64, let, when
from autosparse.backends.codegen.pass_builder import PassBuilder
from autosparse.backends.cuda.codegen.memory import Pointer
from autosparse.backends.cuda.codegen.threads import Launches
from autosparse.backends.cuda.plan import PassSpec

_BLOCK = 64


def emit(spec: PassSpec, launches: Launches) -> None:
    """Emit a kernel of the number of tasks, an int64 to or their results into, and the pass's arguments."""
    tasks, results = T.arg("tasks", T.int64()), Pointer.argument("results", "int64")
    arguments = [_declare(f"argument{n}", kind) for n, kind in enumerate(spec.kinds)]
    for block, thread in launches.launch("tasks", _BLOCK):
        with when((task := let(block * _BLOCK + i64(thread))) < tasks):
            traced = [given.array() if isinstance(given, Pointer) else given for given in arguments]
            if (result := spec.function(PassBuilder(task), *traced)) is not None:
                _or_into(results, let(i64(result)))


def _declare(name: str, kind: str | None) -> Expr:
    if kind is None:
        return None
    return T.arg(name, T.int64()) if kind == "size" else Pointer.argument(name, kind)


def _or_into(results: Pointer, result: Expr) -> None:
    halves = Pointer(results.address, "int32").array()  # CUDA's 64-bit atomics take another type than TVM's
    with when(T.NE(result, i64(0))):
        for n in range(2):
            T.evaluate(
                T.call_extern("int32", "atomicOr", halves.address(n), T.cast(result >> 32 * n, "int32"))
            )
