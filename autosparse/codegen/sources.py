"""A logged config's code, for people to read. It needs only the matrix's shape."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from autosparse.codegen.cache import compiling
from autosparse.codegen.cuda import source_of
from autosparse.device import Cpu, Gpu
from autosparse.errors import InputError
from autosparse.knobs import Config
from autosparse.ops import operator_named
from autosparse.ops.structural import Structural
from autosparse.ops.terms import VALUE
from autosparse.pattern import Pattern
from autosparse.schedule.cpu import plan as cpu
from autosparse.schedule.cuda import plan as cuda
from autosparse.schedule.defaults import with_defaults
from autosparse.signature import Signature, requested
from autosparse.workload import Workload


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
        return source_of(cuda.Plan.of(workload, config).spec)
    with compiling:
        from autosparse.codegen.cpu import kernel

        return "\n\n".join(f.script() for f in kernel.generate(cpu.Plan.of(workload, config).spec).values())
