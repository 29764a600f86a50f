"""Segment reductions on a GPU: one pass turns the ids into pointers, and the plain CSR kernel follows."""

from __future__ import annotations

from typing import Any

import numpy as np

from autosparse.backends.cuda.modules import load_binary
from autosparse.backends.cuda.passes import GpuPasses
from autosparse.backends.cuda.plan import CudaPlan
from autosparse.backends.cuda.program import CudaProgram, Sizes
from autosparse.backends.defaults import with_defaults
from autosparse.matrix.integers import power_below
from autosparse.ops import Operator
from autosparse.ops.offsets import find_offsets
from autosparse.runtime.arrays import as_operand
from autosparse.runtime.gpu_arrays import GpuArray, first_on_gpu
from autosparse.schedule.workload import Workload

_INDEX = np.dtype(np.int32)


def reduce_segments(op: Operator, data: Any, indices: Any, ids: Any, rows: int) -> Any:
    """Run a segment function. It waits for the GPU, to learn whether an index or id is out of place."""
    like: Any = first_on_gpu({"data": data, "indices": indices, "segment_ids": ids})
    data, indices, ids = (
        array if isinstance(array, GpuArray) else like.upload(as_operand("an array", array))
        for array in (data, indices, ids)
    )
    (cols, *features), (count,) = data.shape, ids.shape
    dtype = op.formula.result_dtype(None, [data.dtype])
    workload = Workload.of_segments(op, tuple(features), data.dtype, f"cuda:{data.device}")
    signature = workload.signature
    indptr, short_indices = data.empty((rows + 1,), _INDEX), data.empty((count,), _INDEX)
    passes = GpuPasses(load_binary, workload.gpu)
    if passes.run(data, find_offsets, count + 1, rows, cols, count, ids, indices, indptr, short_indices):
        return None
    data, out = data.converted(signature.dtype), data.empty((rows, *features), signature.dtype)
    if out.nbytes:
        config = with_defaults({}, workload, row_mean=power_below(count / rows))
        spec = CudaPlan.of(workload, config, aligned=data.is_aligned).spec
        passed = {"pointers": indptr.address, "indptr": indptr.address, "indices": short_indices.address}
        sizes = Sizes(rows, cols, items=rows)
        program = CudaProgram(load_binary, spec, data.device, sizes, signature.iteration, {}, list(passed))
        program.run([data], out, None, list(passed.values()))
    return out.converted(dtype).owner
