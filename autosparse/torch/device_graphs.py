"""Running the op on a caller's pattern that is on the GPU. It stays there, and nothing waits."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from autosparse.backends import backend_for
from autosparse.dispatch.usage import USES, WorkloadCost, seconds_of
from autosparse.dtypes import numpy_dtype
from autosparse.knobs import Config
from autosparse.matrix.integers import power_below
from autosparse.matrix.pattern import MatrixSize, Pattern
from autosparse.ops import Operator
from autosparse.ops.terms import VALUE
from autosparse.runtime.device_csr import UNPACKED
from autosparse.runtime.gpu_arrays import TorchArray
from autosparse.runtime.operands import ArrayType, Operands, ValuesOfType
from autosparse.runtime.values import Values, require_entries
from autosparse.schedule.signature import Signature, precision_for
from autosparse.schedule.workload import Workload
from autosparse.torch.device_sorting import sorted_pattern
from autosparse.torch.graphs import is_own, read_pattern

_tuned: dict[Hashable, Config | None] = {}  # the winners of `accelerate`, for all graphs of like density


class _Prepared(NamedTuple):
    workload: Workload
    call: Any


def covers(pattern: Sequence[Any], inputs: Sequence[Any]) -> bool:
    """Return whether the pattern is a caller's, and is on the one GPU that has all the inputs."""
    if not pattern[0].is_cuda or not inputs or is_own(pattern):
        return False
    device = pattern[0].get_device()
    return all(tensor.is_cuda and tensor.get_device() == device for tensor in (*pattern, *inputs))


def run(
    pattern: Sequence[Any], rows: int, cols: int, transposed: bool, op: Operator, inputs: Sequence[Any]
) -> Any:
    """Run an operator. The inputs are its operands, after the values if it reads any."""
    matrix = sorted_pattern(pattern, rows, cols, transposed, by_column=op.formula.fills_cells)
    nnz = matrix.indices.shape[0]
    size = MatrixSize(cols, rows, nnz) if transposed else MatrixSize(rows, cols, nnz)
    if op.reads_values and len(inputs) == len(op.operands):
        inputs = [_ones(op, nnz, inputs), *inputs]
    prepared = _prepare(op, size, inputs[0].get_device(), *((x.shape, x.dtype) for x in inputs))
    result = prepared.call.run(matrix, inputs)
    if (uses := USES.get()) is not None:
        workload = replace(prepared.workload, pattern=read_pattern(pattern, rows, cols, transposed))
        seconds = seconds_of(functools.partial(prepared.call.run, matrix, inputs), workload.device)
        adopt = functools.partial(_adopt, kind := _kind_of(workload))
        uses.append(
            WorkloadCost(workload, UNPACKED, seconds, adopt, functools.partial(adopt, _tuned.get(kind)))
        )
    return result


def _ones(op: Operator, nnz: int, operands: Sequence[Any]) -> Any:
    dtype = op.formula.result_dtype(None, [numpy_dtype(operand.dtype) for operand in operands])
    return operands[0].new_ones(nnz, dtype=TorchArray.native_dtype(dtype))


@functools.lru_cache(maxsize=256)
def _prepare(op: Operator, size: MatrixSize, device: int, *inputs: tuple[Any, Any]) -> _Prepared:
    takes_values = len(inputs) > len(op.operands)
    described = [VALUE, *op.operands] if takes_values else op.operands
    types = {
        operand.label: ArrayType.of(operand.label, TorchArray, shape, dtype, device)
        for operand, (shape, dtype) in zip(described, inputs, strict=True)
    }
    operand_types, values = list(types.values()), Values(in_torch=True)
    if takes_values:
        values_type, *operand_types = operand_types
        require_entries(values_type.shape, size.nnz)
        values = ValuesOfType(values_type, in_torch=True)
    pattern = Pattern.of_size(size)
    operands = Operands.of(op, pattern, values, operand_types)
    dtype = op.formula.result_dtype(values.dtype, operands.dtypes.values())
    signature = Signature.of(op, operands.features, values.features, precision_for(dtype))
    workload = Workload.of(signature, pattern, f"cuda:{device}")
    backend, choices = backend_for(workload.device), _tuned.get(_kind_of(workload))
    return _Prepared(
        workload, backend.prepare_unpacked(workload, choices, replace(operands, types=types), dtype)
    )


def _kind_of(workload: Workload) -> Hashable:
    return workload.signature, workload.device, power_below(workload.pattern.row_mean)


def _adopt(kind: Hashable, config: Config | None) -> None:
    _tuned[kind] = config
    _prepare.cache_clear()
