"""Segment reductions. Their indices are new at every call, so they run plain CSR and never ask the log."""

from __future__ import annotations

from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from autosparse.codegen.cpu import load_pass
from autosparse.device import device_for
from autosparse.errors import InputError
from autosparse.ops import Operator
from autosparse.ops.segment import segments_as_rows
from autosparse.pattern import checked_count, integer_vector
from autosparse.recipe import Filled, Operands, Recipe
from autosparse.runtime.arrays import as_operand, for_kernel
from autosparse.runtime.passes import Passes
from autosparse.runtime.torch_tensors import is_torch
from autosparse.schedule.defaults import default_config
from autosparse.signature import Signature, kernel_dtype, result_dtype
from autosparse.workload import Workload, thread_limit

_INDICES_PER_THREAD = 20_000


def reduce_segments(op: Operator, data: Any, indices: Any, segment_ids: Any, num_segments: Any) -> Any:
    array, indices, ids = (
        as_operand("data", data),
        _indices("indices", indices),
        _indices("segment_ids", segment_ids),
    )
    if checked_count(len(indices)) != len(ids):
        raise InputError(
            f"segment_ids must have an id for each of the {len(indices)} indices, got {len(ids)}"
        )
    if not array.ndim:
        raise InputError("data must have at least one axis, got a single number")
    if num_segments is None:
        num_segments = max(int(ids[-1]) + 1, 0) if len(ids) else 0
    if not isinstance(num_segments, Integral) or int(num_segments) < 0:
        raise InputError(f"num_segments must be an integer of at least 0, got {num_segments!r}")
    threads = min(thread_limit(None), 1 + len(ids) // _INDICES_PER_THREAD)
    passes = Passes(partial(load_pass, device_for("cpu")), threads, threads, is_torch(data))
    pattern = segments_as_rows(passes, indices, ids, (num_segments, len(array)))
    given = [data if is_torch(data) else array]
    operands, dtype = Operands.of(op, pattern, given), result_dtype(op, None, [array.dtype])
    workload = Workload.of(Signature.of(op, operands.features, (), kernel_dtype(dtype)), pattern)
    call = Filled(Recipe.of(workload, default_config(workload)), None).call(operands, dtype, False)
    return call.run(call, given, None)


def _indices(name: str, given: Any) -> np.ndarray:
    array = integer_vector(name, given)
    return for_kernel(array, np.dtype(np.int32 if array.dtype == np.int32 else np.int64))
