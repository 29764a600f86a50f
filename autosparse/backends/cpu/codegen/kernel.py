"""The CPU kernel for a spec, which joins an operator to a format under a schedule."""

from __future__ import annotations

from collections.abc import Callable
from importlib.resources import files
from typing import Any

from autosparse.backends.codegen.compiler import T, function
from autosparse.backends.codegen.ir import Expr
from autosparse.backends.cpu.codegen import per_entry, reduction, scatter, segments, softmax
from autosparse.backends.cpu.codegen.builder import CpuBuilder
from autosparse.backends.cpu.plan import CpuSpec

_GENERATORS: dict[str, Callable[[CpuBuilder], Expr | None]] = {
    "reduction": reduction.emit,
    "per_entry": per_entry.emit,
    "softmax": softmax.emit,
    "scatter": scatter.emit,
}


def intrinsics() -> Any:
    """Return a context in which generated code may call the functions of intrinsics.ll."""
    return T.attr(0, "pragma_import_llvm", files(__package__).joinpath("intrinsics.ll").read_text())


def generate(spec: CpuSpec) -> dict[str, Any]:
    """Return the kernel's TVM functions by name."""
    emit = _GENERATORS[spec.formula.kind]

    def body() -> None:
        builder = segments.SegmentBuilder(spec) if spec.id_dtype else CpuBuilder(spec)
        with intrinsics():
            suspect = (
                segments.emit(builder) if isinstance(builder, segments.SegmentBuilder) else emit(builder)
            )
            T.Return(T.int64(0) if suspect is None else suspect)

    functions = {"task": function("task", body)}
    if spec.spare_rows:
        functions["merge"] = function("merge", lambda: reduction.merge_spare_rows(spec))
    return functions
