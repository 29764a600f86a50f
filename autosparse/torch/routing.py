"""Calls on a `SparseTensor` that autograd or a compiler follows.

torch.compile traces this file, so it keeps to plain Python.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

import autosparse.torch.gradients  # noqa: F401 (registers the op's gradient)
from autosparse.api.structure import Structure
from autosparse.api.tensor import SparseTensor, tensor_of
from autosparse.errors import InputError
from autosparse.ops import Operator
from autosparse.ops.registry import Definition
from autosparse.runtime.arrays import as_numpy
from autosparse.runtime.call_cache import CallCache
from autosparse.runtime.torch_tensors import is_traced, numpy_to_torch
from autosparse.runtime.values import Values
from autosparse.torch.graphs import OwnPattern, OwnValues
from autosparse.torch.library import is_exporting
from autosparse.torch.ops import Matrix, apply
from autosparse.torch.params import constant_params, params_from_json
from autosparse.torch.routines import multiply, solve
from autosparse.torch.values import TracedValues, traced_copy

__all__ = ["call", "multiply", "operator_text", "segments", "solve", "traced_copy", "transposed"]


def call(
    A: SparseTensor,
    op: Definition | Operator,
    operands: Sequence[Any],
    out: Any,
    params: dict[str, Any],
    kernels: CallCache | None = None,
) -> Any:
    """Run an operator as a torch op or, if nothing needs that, on `kernels`, by default A's own."""
    retrace = ""
    if torch.compiler.is_dynamo_compiling():
        is_users = isinstance(op, Definition) and not op.is_built_in
        text = constant_params(params, not is_users)
        operator, reads_values, is_sparse = _untraced(_described, op, len(operands), text)
        if is_users and not is_exporting():
            retrace = text
    else:
        op = op.bind(len(operands), **params)
        operator, reads_values, is_sparse = op.json, op.reads_values, op.formula.sparse
    values = _values_of(A.stored) if reads_values else None
    if not torch.compiler.is_compiling() and not is_traced(values, *operands):
        return A.run(kernels or A.kernels, op.bind(len(operands)), operands, out)
    if out is not None:
        raise InputError("out cannot be given where a gradient is needed or a compiler is tracing")
    _untraced(_attach_pattern, A.structure)
    pattern, (rows, cols) = A.structure.attachments["torch"].tensors, A.structure.pattern.shape
    result = apply(pattern, rows, cols, False, operator, values, [_as_torch(x) for x in operands], retrace)
    return tensor_of(A.structure, TracedValues(result)) if is_sparse else result


def segments(op: Operator, data: Any, indices: Any, ids: Any, rows: int) -> Any:
    coords = torch.stack([_as_torch(array).to(data.device, torch.int64) for array in (ids, indices)])
    return Matrix([coords], rows, data.shape[0]).apply(_untraced(_described, op, 1, "[]")[0], None, data)


def transposed(structure: Structure, keep_pin: bool) -> Structure:
    _untraced(Structure.transposed, structure, keep_pin, True)
    return structure.transposes[keep_pin]


def operator_text(definition: Definition, count: int, **params: Any) -> str:
    """Return what `Matrix.apply` takes for a built-in operator with so many operands."""
    if torch.compiler.is_dynamo_compiling():
        return _untraced(_described, definition, count, constant_params(params, True))[0]
    return definition.bind(count, **params).json


def _values_of(stored: Values) -> Any:
    if not isinstance(stored, TracedValues):
        if stored.is_absent:
            return None
        _untraced(_attach_values, stored)
        return stored.attachments["torch"].tensor
    values = stored.current()
    if not torch.compiler.is_compiling() and "torch" not in stored.attachments:
        stored.attachments["torch"] = OwnValues(Values.adopting(values.detach()))
    return values


def _as_torch(array: Any) -> Any:
    if isinstance(array, torch.Tensor):
        return array
    if torch.compiler.is_dynamo_compiling():
        return torch.as_tensor(array)
    return numpy_to_torch(as_numpy("an operand", array).copy())


def _untraced(function: Callable[..., Any], target: Any, *constants: Any) -> Any:
    """Call the function on the target. The compiler does so once, and again for each other target."""
    if not torch.compiler.is_dynamo_compiling():
        return function(target, *constants)
    return _call_by_id(function, id(target), *constants)  # torch 2.8 passes no object but a function


@torch.compiler.assume_constant_result
def _call_by_id(function: Callable[..., Any], target: int, *constants: Any) -> Any:
    return function(ctypes.cast(target, ctypes.py_object).value, *constants)


def _described(op: Definition | Operator, count: int, params: str) -> tuple[str, bool, bool]:
    bound = op.bind(count, **params_from_json(params))
    return bound.json, bound.reads_values, bound.formula.sparse


def _attach_pattern(structure: Structure) -> None:
    if "torch" not in structure.attachments:
        with _disable_current_modes(), torch.inference_mode(False):
            structure.attachments["torch"] = OwnPattern(structure)


def _attach_values(stored: Values) -> None:
    if "torch" not in stored.attachments:
        with _disable_current_modes(), torch.inference_mode(False):
            stored.attachments["torch"] = OwnValues(stored)
