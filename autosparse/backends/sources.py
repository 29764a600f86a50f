"""A logged config's code, for people to read. It needs only the matrix's shape."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from autosparse.backends import backend_for
from autosparse.backends.defaults import with_defaults
from autosparse.dtypes import Precision
from autosparse.errors import InputError
from autosparse.hardware.devices import Cpu, Gpu
from autosparse.knobs import Config
from autosparse.matrix.pattern import MatrixSize, Pattern
from autosparse.measure.journal import TRAITS
from autosparse.ops import operator_named
from autosparse.ops.terms import VALUE
from autosparse.schedule.signature import Signature, requested
from autosparse.schedule.workload import Workload


def logged_signature(op: str, width: int | None, params: Mapping[str, Any], dtype: np.dtype) -> Signature:
    if "formula" in params and operator_named(op).is_built_in:
        raise InputError(
            f"the log has only the formula of this {op}'s own function, from which no code is made"
        )
    given = {name: value for name, value in params.items() if name not in ("formula", TRAITS, VALUE.name)}
    operator, features = requested(op, width if operator_named(op).operands else None, given)
    return Signature.of(operator, features, tuple(params.get(VALUE.name, ())), Precision.of(dtype))


def readable(
    signature: Signature, shape: tuple[int, int], device: Cpu | Gpu, threads: int, config: Config
) -> str:
    if signature.op.formula.is_routine:
        raise InputError(f"{signature.op.name} is several passes, and has no one source")
    if signature.op.formula.moves_entries:
        raise InputError(
            f"{signature.op.name} runs the same passes under any config, and has no source of its own"
        )
    workload = Workload(
        signature, Pattern.of_size(MatrixSize(*shape, 0)), device, threads, coding=config.get("coding")
    )
    config = with_defaults(config, workload)
    backend = backend_for(device)
    return backend.source(backend.plan(workload, config))
