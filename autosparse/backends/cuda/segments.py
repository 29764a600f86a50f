"""Segment reductions on a GPU: one pass turns the ids into pointers, and the plain CSR kernel follows."""

from __future__ import annotations

from typing import Any

import numpy as np

from autosparse.backends.cuda.modules import load_task
from autosparse.backends.cuda.passes import GpuPasses
from autosparse.backends.cuda.plan import CudaPlan
from autosparse.backends.cuda.program import CudaProgram
from autosparse.backends.defaults import with_defaults
from autosparse.backends.knobs import power_below
from autosparse.matrix.pattern import Pattern
from autosparse.ops import Operator
from autosparse.ops.offsets import find_offsets
from autosparse.runtime.gpu_arrays import GpuArray
from autosparse.schedule.signature import Signature, kernel_dtype, result_dtype
from autosparse.schedule.workload import Workload

_INDEX = np.dtype(np.int32)


def reduce(op: Operator, rows: int, data: GpuArray, indices: GpuArray, ids: GpuArray) -> Any:
    """None if an index or id is out of place. The call waits for the GPU to say so."""
    (cols, *features), (count,), dtype = data.shape, ids.shape, result_dtype(op, None, [data.dtype])
    signature = Signature.of(op, {"data": tuple(features)}, (), kernel_dtype(dtype))
    workload = Workload.of(signature, Pattern.from_coo([], [], (0, 0)), f"cuda:{data.device}")
    indptr, short = data.empty((rows + 1,), _INDEX), data.empty((count,), _INDEX)
    passes = GpuPasses(load_task, workload.gpu)
    if passes.run(data, find_offsets, count + 1, rows, cols, count, ids, indices, indptr, short):
        return None
    data, out = data.converted(signature.dtype), data.empty((rows, *features), signature.dtype)
    if out.nbytes:
        config = with_defaults({}, workload, row_mean=power_below(count / rows))
        spec = CudaPlan.of(workload, config, aligned=data.is_aligned).spec
        arrays = {"pointers": indptr, "indptr": indptr, "indices": short}
        CudaProgram(load_task(spec), spec, (rows, cols, rows, 0, 0), signature.iteration, arrays).run(
            [data], out, []
        )
    return out.converted(dtype).owner
