"""The CUDA kernel for a spec, which joins an operator to a format under a schedule."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

from autosparse.codegen.compiler import function
from autosparse.codegen.cuda import passes, per_entry, reduction, scatter, softmax
from autosparse.codegen.cuda.task import Task
from autosparse.ops.formulas import Formula, PerEntry, Reduction, Scatter, Softmax
from autosparse.schedule.cuda.plan import PassSpec, Source, Spec

_GENERATORS: dict[type[Formula], Callable[[Task], None]] = {
    Reduction: reduction.emit,
    PerEntry: per_entry.emit,
    Softmax: softmax.emit,
    Scatter: scatter.emit,
}


def generate(source: Source) -> dict[str, Any]:
    """The kernel's TVM functions, by name."""
    if isinstance(source, PassSpec):
        return {"task": function("task", lambda: passes.emit(source))}
    spec = cast(Spec, source)
    [emit] = (emit for kind, emit in _GENERATORS.items() if isinstance(spec.formula, kind))
    return {"task": function("task", lambda: emit(Task(spec)))}
