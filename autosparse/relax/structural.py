"""The structural operators and the segment functions in Relax, where a size may depend on the data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from autosparse.backends.codegen.compiler import tvm
from autosparse.backends.cpu.building import PORTABLE
from autosparse.backends.cpu.segments import segment_spec
from autosparse.dtypes import numpy_dtype
from autosparse.errors import InputError, InputTypeError
from autosparse.hardware.devices import cpu_for
from autosparse.matrix.pattern import MAX_SIZE
from autosparse.ops import Operator, fill_empty_rows, reshape, transpose
from autosparse.ops.structural import PassBuilder
from autosparse.relax.linking import (
    constant_of,
    dtype_of,
    kernel_named,
    launch,
    pass_named,
    relax,
    shape_of,
    sizes_tensor,
)
from autosparse.relax.operand import Sparse
from autosparse.schedule.workload import Workload


def _transpose(builder: Any, A: Sparse) -> Sparse:
    if A.known:
        return replace(A, shape=A.shape[::-1], known=A.known.T)
    rows, cols = A.shape
    *csr, order, _ = _run(
        builder, _transposed, (rows, cols, A.indptr, A.indices), [cols + 1, A.nnz, A.nnz, cols]
    )
    return Sparse((cols, rows), None, builder.emit(relax.op.take(A.values, order, axis=0)), (csr[0], csr[1]))


def _reshape(builder: Any, A: Sparse, shape: Any) -> Sparse:
    if A.known:
        known = A.known.rearranged(reshape.Reshape(shape))
        return replace(A, shape=known.shape, known=known)
    if len(new := reshape.Reshape(shape).shape_for(A.shape)) != 2 or not 0 < min(new) <= max(new) <= MAX_SIZE:
        raise InputError(
            f"a matrix that comes at run time is CSR, so its new shape must be a matrix's; got {new}"
        )
    indptr, indices = _run(builder, _reshaped, (*A.shape, *new, A.indptr, A.indices), [new[0] + 1, A.nnz])
    return replace(A, shape=new, csr=(indptr, indices))


def _fill_empty_rows(builder: Any, A: Sparse, default: Any) -> tuple[Sparse, Any]:
    if A.known and A.computed is None:
        filled, empty = A.known.rearranged(fill_empty_rows.FillEmptyRows(default))
        return Sparse.constant(filled), constant_of(np.asarray(empty))
    (rows, cols), features = A.shape, shape_of(A.values)[1:]
    values = relax.op.concat(
        [A.values, constant_of(np.full((1, *features), default, numpy_dtype(dtype_of(A.values))))]
    )
    if A.known:
        numbered = A.known.with_values(np.arange(A.nnz))
        filled, empty = numbered.rearranged(fill_empty_rows.FillEmptyRows(A.nnz))
        values = builder.emit(relax.op.take(values, constant_of(np.array(filled.values)), axis=0))
        return Sparse(A.shape, filled.with_values(None), values), constant_of(empty)
    if rows and not cols:
        raise InputError(f"A must have a column for the new entries, got shape {A.shape}")
    empty, indptr, count = _run(builder, _counted, (rows, A.indptr), [rows, rows + 1, 1])
    size = _size_in(builder, count)
    indices, sources = _run(builder, _filled, (rows, A.indptr, A.indices, indptr), [size, size])
    filled = Sparse(A.shape, None, builder.emit(relax.op.take(values, sources, axis=0)), (indptr, indices))
    return filled, builder.emit(relax.op.astype(empty, "bool"))


EMITTERS: dict[str, Callable[..., Any]] = {
    "transpose": _transpose,
    "reshape": _reshape,
    "fill_empty_rows": _fill_empty_rows,
}


def segments(
    builder: Any,
    op: Operator,
    target: str,
    threads: int | None,
    data: Any,
    indices: Any,
    ids: Any,
    num_segments: Any = None,
) -> Any:
    """Emit a segment function."""
    (cols, *features), kinds = shape_of(data), tuple(map(dtype_of, (indices, ids)))
    if not {*kinds} <= {"int32", "int64"}:
        raise InputTypeError(f"indices and segment_ids must be int32 or int64, got {' and '.join(kinds)}")
    if not all(isinstance(n, int) and n for n in features):
        raise InputError(f"data must have features of known size, got shape {shape_of(data)}")
    ids = builder.match_cast(ids, relax.TensorType(shape_of(indices), kinds[1]))
    if num_segments is None:
        num_segments = _size_in(builder, _run(builder, _segment_count, (*shape_of(ids), ids), [1])[0])
    dtype = op.formula.result_dtype(None, [numpy_dtype(dtype_of(data))])
    workload = Workload.of_segments(
        op, tuple(features), numpy_dtype(dtype_of(data)), cpu_for(target), threads
    )
    spec = segment_spec(workload, index_dtype=kinds[0], id_dtype=kinds[1])
    sizes = sizes_tensor(builder, [num_segments, cols, cols, workload.threads])
    inputs = sizes, ids, indices, builder.emit(relax.op.astype(data, spec.operand_dtype))
    fault = "segment_ids must be sorted and below num_segments, and indices below len(data)"
    output = relax.TensorType((num_segments, *features), spec.operand_dtype)
    [total] = launch(builder, kernel_named(spec), workload.threads, workload.threads, inputs, [output], fault)
    return builder.emit(relax.op.astype(total, dtype.name))


def _run(builder: Any, function: Callable[..., Any], inputs: tuple[Any, ...], sizes: list[Any]) -> list[Any]:
    """Emit a pass of one task, whose outputs are int32 vectors of these sizes."""
    kinds = [dtype_of(a) if isinstance(getattr(a, "ty", None), relax.TensorType) else "size" for a in inputs]
    name = pass_named(PORTABLE, function, (*kinds, *["int32"] * len(sizes)))
    return launch(builder, name, 1, 1, inputs, [relax.TensorType((size,), "int32") for size in sizes])


def _size_in(builder: Any, count: Any) -> Any:
    """Return a symbolic size that is bound to the number in a tensor."""
    size = tvm.tirx.Var("size", "int64")
    shape = relax.call_pure_packed("vm.builtin.tensor_to_shape", count, ty_args=relax.ShapeType(ndim=1))
    builder.match_cast(builder.emit(shape), relax.ShapeType([size]))
    return size


def _transposed(k: PassBuilder, rows: Any, cols: Any, indptr: Any, indices: Any, *result: Any) -> None:
    new_indptr, new_indices, order, counters = result
    k.task = 0
    transpose.count_columns(k, cols, [0, rows], indptr, indices, counters)
    transpose.counts_to_offsets(k, 1, cols, counters, new_indptr)
    transpose.place_entries(k, cols, [0, rows], indptr, indices, counters, None, new_indices, order)


def _reshaped(
    k: PassBuilder,
    rows: Any,
    cols: Any,
    new_rows: Any,
    new_cols: Any,
    indptr: Any,
    indices: Any,
    *result: Any,
) -> None:
    new_indptr, new_indices = result
    k.task = 0
    reshape.renumber(k, [0, rows], cols, indptr, indices, new_rows, new_cols, new_indptr, new_indices)
    new_indptr[new_rows] = indptr[rows]


def _counted(k: PassBuilder, rows: Any, indptr: Any, empty: Any, new_indptr: Any, count: Any) -> None:
    count[0] = fill_empty_rows.write_row_pointers(k, rows, indptr, empty, new_indptr)


def _filled(
    k: PassBuilder, rows: Any, indptr: Any, indices: Any, new_indptr: Any, new_indices: Any, sources: Any
) -> None:
    """Fill in each new entry's column and source. The default value is numbered after the last entry."""
    for row in k.range(0, rows):
        start, new_start = k.let(indptr[row]), k.let(new_indptr[row])
        new_indices[new_start], sources[new_start] = 0, indptr[rows]
        for n in k.range(0, indptr[row + 1] - start):
            new_indices[new_start + n], sources[new_start + n] = indices[start + n], start + n


def _segment_count(k: PassBuilder, count: Any, ids: Any, result: Any) -> None:
    result[0] = 0
    with k.when(count > 0):
        result[0] = k.maximum(k.minimum(ids[count - 1], MAX_SIZE - 1), -1) + 1
