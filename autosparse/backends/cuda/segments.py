"""Segment reductions on a GPU: one pass turns the ids into pointers, and the plain CSR kernel follows."""

from __future__ import annotations

from typing import Any

import numpy as np

from autosparse.backends.cuda.modules import load_task
from autosparse.backends.cuda.passes import GpuPasses
from autosparse.backends.cuda.plan import CudaPlan
from autosparse.backends.cuda.program import CudaProgram
from autosparse.backends.defaults import with_defaults
from autosparse.matrix.integers import power_below
from autosparse.ops import Operator
from autosparse.ops.offsets import find_offsets
from autosparse.runtime.arrays import as_operand
from autosparse.runtime.gpu_arrays import GpuArray, common_home
from autosparse.schedule.workload import Workload

_INDEX = np.dtype(np.int32)


def reduce_segments(op: Operator, data: Any, indices: Any, ids: Any, rows: int) -> Any:
    """The call waits for the GPU, to learn whether an index or id is out of place."""
    home: Any = common_home({"data": data, "indices": indices, "segment_ids": ids})
    data, indices, ids = (
        a if isinstance(a, GpuArray) else home.upload(as_operand("an array", a)) for a in (data, indices, ids)
    )
    (cols, *features), (count,), dtype = data.shape, ids.shape, op.formula.result_dtype(None, [data.dtype])
    workload = Workload.of_segments(op, tuple(features), data.dtype, f"cuda:{data.device}")
    signature = workload.signature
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
