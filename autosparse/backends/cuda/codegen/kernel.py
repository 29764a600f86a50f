"""The CUDA kernel for a spec, which joins an operator to a format under a schedule."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

from autosparse.backends.codegen.compiler import function
from autosparse.backends.cuda.codegen import passes, per_entry, reduction, scatter, softmax
from autosparse.backends.cuda.codegen.builder import CudaBuilder
from autosparse.backends.cuda.plan import CudaSpec, PassSpec, SourceSpec
from autosparse.ops.formulas import Formula, PerEntry, Reduction, Scatter, Softmax

_GENERATORS: dict[type[Formula], Callable[[CudaBuilder], None]] = {
    Reduction: reduction.emit,
    PerEntry: per_entry.emit,
    Softmax: softmax.emit,
    Scatter: scatter.emit,
}


def generate(source: SourceSpec) -> dict[str, Any]:
    """The kernel's TVM functions, by name."""
    if isinstance(source, PassSpec):
        return {"task": function("task", lambda: passes.emit(source))}
    spec = cast(CudaSpec, source)
    [emit] = (emit for kind, emit in _GENERATORS.items() if isinstance(spec.formula, kind))
    return {"task": function("task", lambda: emit(CudaBuilder(spec)))}
