"""A logged config's code, for people to read. It needs only the matrix's shape."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from autosparse.backends.codegen.cache import compiling
from autosparse.backends.cpu import plan as cpu
from autosparse.backends.cuda import plan as cuda
from autosparse.backends.cuda.modules import source_of
from autosparse.backends.defaults import with_defaults
from autosparse.errors import InputError
from autosparse.hardware.devices import Cpu, Gpu
from autosparse.knobs import Config
from autosparse.matrix.pattern import Pattern
from autosparse.ops import operator_named
from autosparse.ops.structural import Structural
from autosparse.ops.terms import VALUE
from autosparse.schedule.signature import Signature, requested
from autosparse.schedule.workload import Workload


def logged_signature(op: str, width: int | None, params: Mapping[str, Any], dtype: np.dtype) -> Signature:
    if "formula" in params and operator_named(op).is_built_in:
        raise InputError(
            f"the log has only the formula of this {op}'s own function, from which no code is made"
        )
    given = {name: value for name, value in params.items() if name not in ("formula", VALUE.name)}
    operator, features = requested(op, width if operator_named(op).operands else None, given)
    return Signature.of(operator, features, tuple(params.get(VALUE.name, ())), dtype)


def readable(
    signature: Signature, shape: tuple[int, int], device: Cpu | Gpu, threads: int, config: Config
) -> str:
    if isinstance(signature.op.formula, Structural):
        raise InputError(
            f"{signature.op.name} runs the same passes under any config, and has no source of its own"
        )
    no_entries = np.broadcast_to(np.int32(0), shape[0] + 1), np.empty(0, np.int32)
    workload = Workload(signature, Pattern(shape, *no_entries, None), device, threads)
    config = with_defaults(config, workload)
    if workload.on_gpu:
        return source_of(cuda.CpuPlan.of(workload, config).spec)
    with compiling:
        from autosparse.backends.cpu.codegen import kernel

        return "\n\n".join(
            f.script() for f in kernel.generate(cpu.CpuPlan.of(workload, config).spec).values()
        )
