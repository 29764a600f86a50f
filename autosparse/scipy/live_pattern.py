"""Kernels that run on a caller's own CSR arrays, and so follow every change to them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from autosparse.backends.cpu.in_place import IN_PLACE, InPlaceProduct, sample_of
from autosparse.concurrency.lazy import cached_property
from autosparse.dispatch import lookups
from autosparse.dispatch.dispatcher import Dispatcher
from autosparse.dispatch.tiers import TieredCall
from autosparse.dispatch.usage import WorkloadCost
from autosparse.dtypes import Precision
from autosparse.errors import InputError
from autosparse.hardware.devices import host_cpu
from autosparse.matrix.pattern import MatrixSize, Pattern, checked_indptr, indices_within
from autosparse.ops import OPERATORS
from autosparse.ops.formulas import Shape
from autosparse.runtime.call import Call
from autosparse.runtime.values import Values
from autosparse.schedule.signature import Signature
from autosparse.schedule.workload import Workload

KERNEL_DTYPES = ("float32", "float64", "complex64", "complex128")

_LARGE_WORK = 5_000_000  # multiplications in a product, from which its width gets a kernel of its own at once


class LivePattern:
    """Checks a pair of index arrays once, and keeps no reference to them. As in SciPy, writes are trusted."""

    def __init__(
        self, indptr: np.ndarray, indices: np.ndarray, shape: Any, threads: int | None, calls: float
    ) -> None:
        self.shape, self._threads = shape, threads
        index_dtype = np.result_type(indptr, indices, np.int32)
        indices = indices[: indptr[-1]]
        self.may_be_logged = lookups.may_be_logged(MatrixSize(shape[0], shape[1], len(indices)), None)
        if calls > 1 or self.may_be_logged:
            self._dispatcher = Dispatcher(Pattern.from_csr(indptr, indices, shape), IN_PLACE, threads)
        else:
            indices_within("column", indices, shape[1])
            self._dispatcher = _stand_in(shape, checked_indptr(indptr, shape[0], len(indices)), threads)
        self._dispatcher.expect(calls)
        products = _Products(self._dispatcher, index_dtype, sample_of(indices))
        self._call_for = functools.lru_cache(1024)(products.prepare)

    def multiply(self, transposed: bool, arrays: Iterable[Any], X: np.ndarray, dtype: np.dtype) -> np.ndarray:
        indptr, indices, data = arrays
        if len(indptr) != self.shape[0] + 1 or indptr[-1] > min(len(indices), len(data)):
            raise InputError("the matrix's indptr does not fit its shape, its indices or its data")
        return self._call_for(transposed, X.shape, dtype).run((indptr, indices, data, X), None)

    def cost(self, pattern: Pattern, features: Shape, dtype: np.dtype, cost: float) -> WorkloadCost:
        """Return what to tune for operands with these features. `pattern` is that of the arrays."""
        workload = Workload.of(product_signature(features, dtype), pattern, threads=self._threads)
        return WorkloadCost(workload, IN_PLACE, cost, functools.partial(self._dispatcher.adopt, workload))


class _Products:
    def __init__(self, dispatcher: Dispatcher, index_dtype: np.dtype, sample: np.ndarray) -> None:
        self._by_rows, self._index_dtype, self._sample = dispatcher, index_dtype, sample

    def prepare(self, transposed: bool, shape: Shape, dtype: np.dtype) -> Call:
        dispatcher = self._by_columns if transposed else self._by_rows
        indptr = self._by_rows.pattern.indptr if transposed else None
        on_kernel = functools.partial(InPlaceProduct, self._index_dtype, self._sample, shape, indptr)
        tier = dispatcher.tier_for(product_signature(shape[1:], dtype), host_cpu())
        assert tier.kernel
        if not tier.kernel.workload.signature.symbolic:
            return on_kernel(tier.kernel)
        is_large = dispatcher.pattern.nnz * shape[1] >= _LARGE_WORK
        dispatcher.earlier_calls = math.inf if is_large else 0
        return TieredCall(dispatcher, tier, Values(), on_kernel)

    @cached_property
    def _by_columns(self) -> Dispatcher:
        rows, cols, nnz = self._by_rows.pattern.size
        return _stand_in((cols, rows), np.linspace(0, nnz, cols + 1).astype(np.int32), self._by_rows.threads)


def _stand_in(shape: tuple[int, int], indptr: np.ndarray, threads: int | None) -> Dispatcher:
    """Return a dispatcher for these row lengths, which are all that a default schedule depends on."""
    indices = np.zeros(indptr[-1], np.int32)  # which are never touched, and so take no memory
    dispatcher = Dispatcher(Pattern(shape, indptr, indices, None), IN_PLACE, threads)
    dispatcher.may_predict = False
    return dispatcher


def product_signature(features: Shape, dtype: np.dtype) -> Signature:
    op = OPERATORS["spmm" if features else "spmv"].bind(1)
    return Signature.of(op, {op.operands[0].name: features}, (), Precision.of(dtype))
