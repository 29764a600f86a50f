"""The arguments that `tune`, `compile` and `best` share, checked, and the kernel that they lead to."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from autosparse.api.kernel import ComputingKernel, Kernel, ProductKernel, SolveKernel, StructuralKernel
from autosparse.api.products import require_factors
from autosparse.api.tensor import SparseTensor, as_tensor
from autosparse.api.triangular import require_square
from autosparse.backends import backend_for
from autosparse.dispatch import choice
from autosparse.dispatch.choice import Origin, for_values
from autosparse.dtypes import Precision, is_integer, numpy_dtype, promote
from autosparse.errors import InputError, InputTypeError
from autosparse.knobs import Config
from autosparse.matrix import io
from autosparse.ops import Operator, operator_named
from autosparse.ops.terms import VALUE
from autosparse.records.location import Database
from autosparse.schedule.pin import Pin
from autosparse.schedule.signature import Signature, Sizes, requested
from autosparse.schedule.workload import Workload

_KERNELS: dict[str, type[Kernel]] = {
    "structural": StructuralKernel,
    "spgemm": ProductKernel,
    "solve_triangular": SolveKernel,
}


@dataclass(frozen=True)
class KernelRequest:
    tensor: SparseTensor
    op: Operator
    workload: Workload
    pin: Pin
    params: Mapping[str, Any]  # the operator's own
    follows_dtype: bool = False  # whether neither the caller nor floating values have settled it

    @classmethod
    def of(
        cls,
        name: str,
        A: Any,
        *,
        width: Any,
        dtype: DTypeLike | None,
        format: str | None,
        params: Mapping[str, Any],
        **where: Any,
    ) -> KernelRequest:
        tensor = as_tensor(A)
        op, features = requested(name, width, params)
        own = {key: value for key, value in params.items() if key in operator_named(name).defaults}
        pin = tensor.structure.pin if format in (None, tensor.structure.pin.name) else Pin.of(format)
        if op.formula.moves_entries:
            return cls(
                tensor, op, Workload.of(Signature.structural(name), tensor.pattern, **where), Pin(), own
            )
        if op.formula.is_routine:
            return cls(tensor, op, _routine_workload(op, tensor, features, dtype, own, where), Pin(), own)
        if (heads := features.pop(VALUE.name, None)) and heads != tensor.stored.features:
            tensor = _with_heads(tensor, heads)
        signature = Signature.of(
            op, features, tensor.stored.features, Precision.of(_dtype(tensor, op.reads_values, dtype))
        )
        follows_dtype = dtype is None and (
            not op.reads_values or tensor.stored.is_absent or is_integer(tensor.dtype)
        )
        workload = for_values(Workload.of(signature, tensor.pattern, **where), tensor.stored)
        return cls(tensor, op, workload, pin, own, follows_dtype)

    def kernel(self, config: Config, origin: Origin) -> Kernel:
        return _KERNELS.get(self.op.formula.kind, ComputingKernel)(self, config, origin)

    def chosen_kernel(self, calls: float, db: Database = None) -> Kernel:
        return self.kernel(*choice.choose(self.workload, self.pin, db, calls))

    def adopt(self, config: Config) -> None:
        self.tensor.structure.dispatcher.adopt(self.workload, config)

    def export(self, config: Config) -> bytes:
        """Return the file that `load_kernel` reads."""
        if self.workload.op.formula.moves_entries:
            raise InputError(
                "only a kernel that computes can be exported, and not one that only moves entries"
            )
        if self.workload.op.formula.is_routine:
            raise InputError(f"{self.op.name} is several passes, and cannot be exported as one kernel")
        backend = backend_for(self.workload.device)
        return backend.export(backend.build(self.workload, config), self.tensor.stored)


def _routine_workload(
    op: Operator,
    tensor: SparseTensor,
    features: Mapping[str, Sizes],
    dtype: DTypeLike | None,
    params: Mapping[str, Any],
    where: Mapping[str, Any],
) -> Workload:
    """Return the workload of the calls that the operator's function would make with these matrices."""
    matrices = [tensor]
    if op.formula.has_second_matrix:
        matrices.append(_second_matrix(tensor, params.get("B")))
        require_factors(tensor.pattern, matrices[1].pattern)
    if op.formula.solves_rows_in_turn:
        require_square(tensor.pattern)
    if dtype is None:
        dtypes = [matrix.dtype for matrix in matrices if not matrix.stored.is_absent]
    else:
        dtypes = [_dtype(matrix, True, dtype) for matrix in matrices]
    width = math.prod(size or 1 for shape in features.values() for size in shape)
    signature = Signature.routine(op, op.formula.result_dtype(None, dtypes), width)
    return Workload.of(signature, tensor.pattern, other=matrices[-1].pattern, **where)


def _second_matrix(A: SparseTensor, B: Any) -> SparseTensor:
    """Return the matrix that `B=` names: itself, "A", "A.T" or a file. The default is A if that is square."""
    if B is None:
        B = "A" if A.shape[0] == A.shape[-1] else "A.T"
    if not isinstance(B, str | os.PathLike):
        return as_tensor(B)
    if B in ("A", "A.T"):
        return A if B == "A" else A.T
    return SparseTensor.from_pattern(*io.read(B)[0])


def _dtype(tensor: SparseTensor, reads_values: bool, dtype: DTypeLike | None) -> np.dtype:
    if dtype is None and not reads_values:
        return np.dtype(np.float32)
    if dtype is None:
        return promote([tensor.dtype, np.dtype(np.float32)]) if is_integer(tensor.dtype) else tensor.dtype
    wanted = numpy_dtype(dtype)
    lost = tensor.dtype.kind == "c" != wanted.kind or (is_integer(wanted) and not is_integer(tensor.dtype))
    if lost and reads_values and not tensor.stored.is_absent:
        raise InputTypeError(f"dtype must be able to hold the matrix's {tensor.dtype} values, got {wanted}")
    return wanted


def _with_heads(tensor: SparseTensor, heads: Any) -> SparseTensor:
    """Return the tensor with each value repeated for every head."""
    features = tensor.stored.features
    if features or None in heads:
        raise InputError(f"heads must be the shape of the values' features, {features}; got {heads}")
    column = tensor.stored.on_host(tensor.nnz).reshape(-1, *[1] * len(heads))
    return tensor.with_values(np.broadcast_to(column, (tensor.nnz, *heads)))
