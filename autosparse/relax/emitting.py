"""Emitting an operator as a call in a Relax function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tvm_ffi

from autosparse.backends.base import PackedKernel
from autosparse.backends.codegen.compiler import tvm
from autosparse.backends.cpu.arguments import arguments_for, shape_numbers, task_count
from autosparse.backends.cpu.backend import BACKEND
from autosparse.backends.cpu.plan import CpuPlan
from autosparse.backends.cpu.values import pack_values
from autosparse.backends.defaults import with_defaults
from autosparse.dispatch import choice
from autosparse.dtypes import numpy_dtype
from autosparse.errors import InputError, InputTypeError
from autosparse.hardware.devices import cpu_for
from autosparse.matrix.pattern import Pattern
from autosparse.ops import Operator, operator_named
from autosparse.ops.terms import VALUE
from autosparse.records.location import Database
from autosparse.relax import structural
from autosparse.relax.linking import (
    constant_of,
    dtype_of,
    kernel_named,
    launch,
    relax,
    shape_of,
    sizes_tensor,
)
from autosparse.relax.operand import Sparse
from autosparse.runtime.launch import Scratch
from autosparse.schedule.pin import Pin
from autosparse.schedule.signature import Signature, precision_for
from autosparse.schedule.workload import Workload

_PROBES = (1009, 2003)  # two sizes for a symbolic axis: every stride and extent is linear in it
_USUAL_ROW = 16  # the row length that is assumed for a matrix that comes at run time


def emit(
    builder: Any,
    op: str,
    *arguments: Any,
    target: str = "cpu",
    threads: int | None = None,
    db: Database = None,
    **params: Any,
) -> Any:
    """Call an operator on a `Sparse` matrix and then its Relax operands, or a segment function on its own.

    It returns the operator's result in Relax terms. The module then needs `link` or `Sparsify`.
    """
    definition = operator_named(op)
    given = [builder.normalize(a) if isinstance(a, tvm.ir.Expr) else a for a in arguments]
    if op.startswith("segment_") and given and not isinstance(given[0], Sparse):
        return structural.segments(builder, definition.bind(1), target, threads, *given, **params)
    if not given or not isinstance(matrix := given[0], Sparse):
        raise InputTypeError("the first argument must be an autosparse.relax.Sparse")
    if op in structural.EMITTERS:
        return structural.EMITTERS[op](builder, matrix, *given[1:], **params)
    bound = definition.bind(len(given) - 1, **params)
    return RelaxCall.of(bound, matrix, given[1:], target, threads).emit(builder, db)


@dataclass(frozen=True)
class RelaxCall:
    """One call of an operator on Relax operands, checked and ready to emit."""

    matrix: Sparse
    operands: dict[str, Any]
    workload: Workload
    dtype: np.dtype  # of the result
    symbol: Any  # the one symbolic size among the features, if there is one

    @classmethod
    def of(
        cls, op: Operator, matrix: Sparse, given: Sequence[Any], target: str, threads: int | None
    ) -> RelaxCall:
        assert not op.formula.moves_entries
        operands = {operand.name: value for operand, value in zip(op.operands, given, strict=True)}
        pattern = matrix.known.pattern if matrix.known else _placeholder_pattern(matrix.shape)
        values = shape_of(matrix.values)[1:] if matrix.dtype else ()
        dtypes = [numpy_dtype(dtype_of(value)) for value in given]
        dtype = op.formula.result_dtype(numpy_dtype(matrix.dtype) if matrix.dtype else None, dtypes)
        shapes = _shapes(op, operands, pattern, matrix.nnz)
        symbols = [n for shape in shapes.values() for n in shape if not isinstance(n, int)]
        is_batch = op.formula.has_batch_axes
        if not is_batch and not all(_same(n, symbols[0]) for n in symbols):
            raise InputError(f"the features of {op.name} can have one symbolic size, got {symbols}")
        low, high = (_features(op, shapes, pattern, probe) for probe in _PROBES)
        features = {
            name: tuple(a if a == b else None for a, b in zip(low[name], high[name], strict=True))
            for name in low
        }
        workload = Workload.of(
            Signature.of(op, features, values, precision_for(dtype)), pattern, cpu_for(target), threads
        )
        return cls(matrix, operands, workload, dtype, symbols[0] if symbols and not is_batch else None)

    @property
    def pin(self) -> Pin:
        """The formats that the call may use. By default these are the ones without padding.

        A module cannot run again after a NaN, so its kernels must test for padding, and few formats repay
        that.
        """
        pin = self.matrix.known.structure.pin if self.matrix.known else Pin("csr")
        return pin if pin.name else Pin("unpadded")

    def emit(self, builder: Any, db: Database) -> Any:
        workload, matrix, plan = self.workload, self.matrix, self._plan(db)
        layout, spec = BACKEND.pack(workload, plan), plan.spec
        numbers, shape = self._sizes(plan)
        values = self._values(builder, PackedKernel(workload, plan, None, layout))
        arguments = arguments_for(
            workload, plan, layout, {VALUE.name: values}, numbers, None if matrix.known else matrix.nnz
        )
        arguments["sizes"] = sizes_tensor(builder, arguments["sizes"])
        if matrix.csr:
            arrays = {"pointers": matrix.indptr, "indptr": matrix.indptr, "indices": matrix.indices}
            arguments |= {name: array for name, array in arrays.items() if name in arguments}
        if spec.row_buffers and not matrix.known:
            starts = relax.op.take(matrix.indptr, constant_of(layout.bounds), axis=0)
            arguments["row_buffer_starts"] = builder.emit(starts)
        inputs = [a for a in arguments.values() if not isinstance(a, Scratch)]
        inputs += [_cast(builder, operand, spec.operand_dtype) for operand in self.operands.values()]
        outputs = [relax.TensorType(shape, spec.result_dtype)]
        outputs += [relax.TensorType(a.shape, a.dtype) for a in arguments.values() if isinstance(a, Scratch)]
        tasks = task_count(plan, layout, numbers)
        result = launch(builder, kernel_named(spec), tasks, plan.config["threads"], inputs, outputs)[0]
        result = _cast(builder, result, self.dtype.name)
        return matrix.with_values(result) if workload.op.formula.sparse else result

    def _plan(self, db: Database) -> CpuPlan:
        workload = self.workload
        if self.matrix.known:
            config = choice.choose(workload, self.pin, db)[0]
            config = config.replace(split="work") if config.get("split") == "entries" else config
        else:
            config = with_defaults(
                {"threads": workload.threads, "chunks": 4, "split": "rows"}, workload, _USUAL_ROW
            )
        plan = CpuPlan.of(workload, config if workload.pattern.nnz else with_defaults({}, workload))
        spec = replace(plan.spec, scratch_last=True)
        if spec.format.pads:
            spec = replace(spec, has_zero=False, vector_operand=False, maps_entries=True, mirrors=False)
            plan = replace(plan, layout_options=replace(plan.layout_options, mirrors=False))
        return replace(plan, spec=spec)

    def _values(self, builder: Any, kernel: PackedKernel) -> Any:
        workload, matrix, spec = self.workload, self.matrix, kernel.plan.spec
        if not workload.op.reads_values:
            return None
        if matrix.known and matrix.computed is None:
            return pack_values(kernel, matrix.known.stored)[VALUE.name]
        values = _cast(builder, matrix.values, spec.values_dtype)
        if not spec.packs_values or kernel.layout.entries is None:
            return values
        return builder.emit(relax.op.take(values, constant_of(np.maximum(kernel.layout.entries, 0)), axis=0))

    def _sizes(self, plan: CpuPlan) -> tuple[list[Any], tuple[Any, ...]]:
        """Return the sizes that the kernel takes as arguments, and the result's shape."""
        op, pattern, signature = self.workload.op, self.workload.pattern, self.workload.signature
        shapes = _shapes(op, self.operands, pattern, self.matrix.nnz)

        def at(probe: int) -> list[Any]:
            features = op.formula.result_features(signature.nominal | _features(op, shapes, pattern, probe))
            return [*features, *shape_numbers(self.workload, plan, _probed(shapes, probe))]

        if self.symbol is None:
            features, numbers = signature.result_features, shape_numbers(self.workload, plan, shapes)
        else:
            slopes = [
                (a, (b - a) // (_PROBES[1] - _PROBES[0])) for a, b in zip(*map(at, _PROBES), strict=True)
            ]
            sizes = [self.symbol * slope + (a - slope * _PROBES[0]) if slope else a for a, slope in slopes]
            count = len(signature.result_features)
            features, numbers = tuple(sizes[:count]), sizes[count:]
        shape = op.formula.result_shape(features, shapes, pattern.size)
        if op.formula.per_entry:
            shape = (self.matrix.nnz, *shape[1:])
        return numbers, shape


def _placeholder_pattern(shape: tuple[int, ...]) -> Pattern:
    """Return a pattern for a matrix that comes at run time. Only its shape reaches the kernel."""
    count = 1 if all(shape) else 0
    return Pattern.from_coo([0] * count, [0] * count, shape)


def _shapes(
    op: Operator, operands: Mapping[str, Any], pattern: Pattern, nnz: Any
) -> dict[str, tuple[Any, ...]]:
    """Return the operands' shapes, with the pattern's number of entries. Matrix axes cannot be symbolic."""
    shapes = {name: shape_of(value) for name, value in operands.items()}
    for operand in op.operands:
        shape = shapes[operand.name]
        if operand.index == "entry" and shape and _same(shape[0], nnz):
            shapes[operand.name] = shape = (pattern.nnz, *shape[1:])
        matrix_axes = shape[op.formula.matrix_axes(operand)]
        if not all(isinstance(n, int) for n in matrix_axes):
            raise InputError(f"{operand.name} must have a known size along the matrix, got shape {shape}")
    return shapes


def _same(a: Any, b: Any) -> bool:
    return a == b if isinstance(a, int) and isinstance(b, int) else tvm_ffi.structural_equal(a, b)


def _probed(shapes: Mapping[str, tuple[Any, ...]], probe: int) -> dict[str, tuple[int, ...]]:
    return {name: tuple(n if isinstance(n, int) else probe for n in shape) for name, shape in shapes.items()}


def _features(
    op: Operator, shapes: Mapping[str, tuple[Any, ...]], pattern: Pattern, probe: int
) -> dict[str, Any]:
    return op.features(pattern.size, _probed(shapes, probe))


def _cast(builder: Any, tensor: Any, dtype: str) -> Any:
    return tensor if dtype_of(tensor) == dtype else builder.emit(relax.op.astype(tensor, dtype))
