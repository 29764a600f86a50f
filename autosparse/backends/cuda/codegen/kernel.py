"""The CUDA kernel for a spec, which joins an operator to a format under a schedule."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

from autosparse.backends.codegen.compiler import function
from autosparse.backends.cuda.codegen import passes, per_entry, reduction, scatter, softmax
from autosparse.backends.cuda.codegen.builder import CudaBuilder
from autosparse.backends.cuda.plan import CudaSpec, PassSpec, SourceSpec

_GENERATORS: dict[str, Callable[[CudaBuilder], None]] = {
    "reduction": reduction.emit,
    "per_entry": per_entry.emit,
    "softmax": softmax.emit,
    "scatter": scatter.emit,
}


def generate(source: SourceSpec) -> dict[str, Any]:
    """The kernel's TVM functions, by name."""
    if isinstance(source, PassSpec):
        return {"task": function("task", lambda: passes.emit(source))}
    spec = cast(CudaSpec, source)
    emit = _GENERATORS[spec.formula.kind]
    return {"task": function("task", lambda: emit(CudaBuilder(spec)))}
