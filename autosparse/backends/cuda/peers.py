"""torch and CuPy on a GPU, where they are installed: as a way to cuSPARSE, and as callers."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from autosparse.ops.terms import VALUE
from autosparse.runtime.gpu_arrays import on_host
from autosparse.runtime.torch_tensors import numpy_to_torch
from autosparse.schedule.workload import Workload

_DELAY = 20_000_000  # cycles

Calls = Iterator[Callable[[], object]]


def cusparse_calls(workload: Workload, arrays: Mapping[str, np.ndarray]) -> list[Calls]:
    """Each library's way to make the same call, on the default stream and with 32-bit indices."""
    op, pattern, ordinal = workload.op.name, workload.pattern, workload.gpu.ordinal
    operands = [arrays[name] for name in workload.operand_shapes]
    plain = arrays[VALUE.name].ndim == 1 and all(operand.ndim <= 2 and operand.size for operand in operands)
    if (
        op not in ("spmv", "spmm", "sddmm")
        or workload.dtype not in ("f4", "f8")
        or not plain
        or not pattern.nnz
    ):
        return []
    csr = pattern.indptr, pattern.indices, pattern.to_sorted_order(arrays[VALUE.name])

    def through_torch(torch: Any) -> Calls:
        there = partial(torch.tensor, device=f"cuda:{ordinal}")
        A, (X, *more) = torch.sparse_csr_tensor(*map(there, csr), pattern.shape), map(there, operands)
        if op != "sddmm":
            yield partial(torch.matmul, A, X)
        elif X.ndim == 2 and X.shape[1] == more[0].shape[-1]:  # without our product with the values
            yield partial(torch.sparse.sampled_addmm, A, X, more[0].T, beta=0)

    def through_cupy(cupy: Any) -> Calls:
        from cupyx import cusparse
        from cupyx.scipy.sparse import csr_matrix

        cupy.cuda.Device(ordinal).use()
        A = csr_matrix(tuple(map(cupy.asarray, csr[::-1])), shape=pattern.shape)
        A.sum_duplicates()
        yield partial(getattr(cusparse, op), A, cupy.asarray(operands[0], order="F"))

    ways = (through_torch, _torch()), (through_cupy, op != "sddmm" and _cupy())
    return [way(library) for way, library in ways if library]


def on_side_streams(
    workload: Workload, run: Callable[[Sequence[Any], Any], Any], operands: Sequence[np.ndarray]
) -> Iterator[Callable[[], np.ndarray]]:
    """`run(operands, out)` with each library's arrays, all within a stream that does not wait for others."""
    ordinal = workload.gpu.ordinal

    def with_torch() -> np.ndarray:
        with torch.cuda.stream(torch.cuda.Stream(ordinal)):
            arrays = [numpy_to_torch(operand).cuda(ordinal) for operand in operands]
            run(arrays, None)  # builds and packs
            torch.cuda._sleep(_DELAY)
            return on_host(
                run([array.clone() for array in arrays], None)
            )  # on another stream it runs too early

    def with_cupy() -> np.ndarray:
        with cupy.cuda.Device(ordinal), cupy.cuda.Stream(non_blocking=True):
            return on_host(run([cupy.array(operand) for operand in operands], None))

    if torch := _torch():
        yield with_torch
    if (cupy := _cupy()) and workload.dtype.name != "bfloat16":
        yield with_cupy


@cache
def _torch() -> Any:
    if sys.modules.get("torch", ...) is None:  # the worker has kept tvm_ffi from importing it
        del sys.modules["torch"]
    with contextlib.suppress(ImportError):
        import torch

        return torch if torch.cuda.is_available() else None
    return None


@cache
def _cupy() -> Any:
    with contextlib.suppress(Exception):  # it may be installed, and yet not work
        import cupy

        return cupy if cupy.ones(1).sum() else None
    return None
