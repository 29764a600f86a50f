"""A solver's matrix, which is packed once enough products are in sight to repay that."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from autosparse.api.structure import Structure
from autosparse.api.tensor import SparseTensor, tensor_of
from autosparse.backends.base import PackedKernel
from autosparse.backends.cpu.backend import BACKEND
from autosparse.backends.cpu.compact import Compact, compact_config, packing_in_calls
from autosparse.backends.cpu.program import CpuBoundKernel
from autosparse.dispatch.choice import for_values
from autosparse.dispatch.determinism import is_deterministic
from autosparse.hardware.devices import host_cpu
from autosparse.matrix.entries import Entries, from_scipy
from autosparse.matrix.pattern import Pattern, checked_indptr, indices_within
from autosparse.runtime.arrays import for_kernel
from autosparse.runtime.values import Values
from autosparse.schedule.workload import Workload
from autosparse.scipy.arrays import csc_array, csr_array, tensor_for_solve
from autosparse.scipy.live_pattern import product_signature


@dataclass
class _History:
    """What solves on one pattern and dtype have in common."""

    products: int = 0
    candidate: tuple[Workload, Compact] | None = None


class SolverMatrix:
    """Starts on the logged kernel or on plain CSR. It times nothing, so each run takes the same steps."""

    def __init__(self, A: Any, dtype: np.dtype) -> None:
        self._tensor, self.size, self.dtype = _tensor_of(A), A.shape[0], dtype
        self._dispatcher = self._tensor.structure.dispatcher
        self._tier = self._dispatcher.tier_for(product_signature((), dtype), host_cpu(), self._tensor.stored)
        self._history = self._tensor.structure.attachments.setdefault(f"solves in {dtype}", _History())
        self._earlier_products = self._history.products
        self.kernel = self._bind()

    def count(self, products: int) -> None:
        self._history.products += products

    def expect(self, products: float) -> None:
        """Pack the matrix if that pays within so many products, or as many as earlier solves have had."""
        products, workload = products + self._earlier_products, self._tier.workload
        assert workload
        if self._tier.is_final or self._dispatcher.pin.name or is_deterministic():
            return
        if products < packing_in_calls(workload):
            return
        if self._history.candidate is None:
            workload = for_values(workload, self._tensor.stored)
            self._history.candidate = workload, compact_config(workload)
        workload, (config, calls_to_repay) = self._history.candidate
        if products >= calls_to_repay:
            plan = BACKEND.plan(workload, config)  # `build` would measure all features, to check the padding
            kernel = PackedKernel(
                workload, plan, BACKEND.compile(workload, plan), BACKEND.pack(workload, plan)
            )
            self._dispatcher.adopt(workload, config, kernel)
            self.kernel = self._bind()

    def _bind(self) -> CpuBoundKernel:
        """The values stay packed for the tensor's next solve."""
        assert self._tier.kernel
        bound = self._tensor.kernels.bind(self._tier.kernel)
        self._tensor.stored.attachments["solver"] = bound
        assert isinstance(bound, CpuBoundKernel)
        return bound


def _tensor_of(A: Any) -> SparseTensor:
    """Return the matrix's own tensor if it keeps one, or else one that borrows its arrays for this solve."""
    if isinstance(A, SparseTensor):
        return A
    if isinstance(A, csr_array | csc_array) and (kept := tensor_for_solve(A)) is not None:
        return kept
    pattern, values = from_scipy(A) if A.format in ("csc", "coo", "bsr") else _borrowed(A.tocsr())
    return tensor_of(Structure.of(pattern), Values(values))


def _borrowed(A: Any) -> Entries:
    indices, values = A.indices[: A.nnz], A.data[: A.nnz]
    indptr = checked_indptr(A.indptr, A.shape[0], len(indices))
    pattern = Pattern(
        A.shape, indptr, for_kernel(indices_within("column", indices, A.shape[1]), indptr.dtype), None
    )
    is_sorted = pattern.to_scipy(values).has_sorted_indices
    return Entries(pattern if is_sorted else Pattern.from_csr(indptr, indices, A.shape), values)
