"""The public operators as calls of the ops, for when autograd or a compiler is watching.

torch.compile traces this file, so it keeps to plain Python.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

import autosparse.torch.gradients  # noqa: F401 (registers them)
from autosparse.errors import InputError, InputTypeError
from autosparse.runtime.gpu_arrays import on_host
from autosparse.runtime.torch_tensors import numpy_to_torch
from autosparse.torch import ops
from autosparse.torch.graphs import index_of

_AXES = {"spmv": (1,), "spmm": (1,), "gspmm": (1,), "sddmm": (0, 1), "gsddmm": (0, 1), "attention": (0, 1, 1)}
_SEGMENTS = {"segment_sum": "sum", "segment_mean": "mean", "segment_sqrt_n": "sum"}

NAMES = (*_AXES, *_SEGMENTS, "linear", "softmax", "add")


def call(name: str, A: Any, operands: tuple[Any, ...], params: dict[str, Any]) -> Any:
    """For an operator with a sparse result, it gives the values."""
    tensors = [x for x in (*operands, A.tracked) if isinstance(x, torch.Tensor)]
    device = tensors[0].device if tensors else torch.device("cpu")
    _make_index(A.structure, str(device))
    index = A.structure.tensors[str(device)]
    reads = name not in ("gsddmm", "attention", *_SEGMENTS) and params.get("message") != "copy"
    reads = reads and not (name == "gspmm" and len(operands) > 1)
    values = A.tracked if reads else None
    if reads and values is None and A.stored is not None:
        _make_values(A.valued, str(device))
        values = A.valued.tensors[str(device)]
    *operands_, values = _of_one_dtype([*(as_torch(x, device) for x in operands), values], name, params)
    shape = A.shape[::-1] if params.get("transposed") else A.shape
    _require_shapes(name, shape, operands_)
    return _call(name, index, values, shape, operands_, params)


def _call(name: str, index: Any, values: Any, shape: Any, operands: list[Any], params: dict[str, Any]) -> Any:
    rows, cols = shape
    if name in ("spmv", "spmm", "gspmm"):
        E, how = (
            operands[1] if len(operands) > 1 else values,
            (params.get("message", "mul"), params.get("reduce", "sum")),
        )
        return ops.gspmm(index, operands[0], E, rows, *how, False)
    if name in _SEGMENTS:
        return segments(name, index, operands[0], rows)
    if name == "linear":
        bias = operands[1] if len(operands) > 1 else None
        return ops.linear(
            index, values, operands[0], bias, rows, params.get("relu", False), "transposed" in params
        )
    if name == "attention":
        return ops.attention(index, *operands, params.get("scale"))
    if name == "add":
        return ops.add(index, values, operands[0], rows, cols)
    if name == "gsddmm" or (name == "sddmm" and values is None):
        return ops.gsddmm(index, *operands, "dot" if name == "sddmm" else params.get("message", "add"))
    if name == "sddmm":
        return ops.sddmm(index, values, *operands)
    return ops.softmax(
        index, torch.ones(index.shape[1], device=index.device) if values is None else values, rows, cols
    )


def segments(name: str, index: Any, data: Any, rows: int) -> Any:
    total = ops.gspmm(index, data, None, rows, "copy", _SEGMENTS[name], False)
    if name != "segment_sqrt_n":
        return total
    counts = ops.gspmm(
        index, data.new_ones(data.shape[0], dtype=torch.float64), None, rows, "copy", "sum", False
    )
    return total / counts.clamp(min=1).sqrt().to(total.dtype).reshape(rows, *[1] * (data.dim() - 1))


def as_torch(array: Any, device: Any) -> Any:
    return array if isinstance(array, torch.Tensor) else torch.tensor(array, device=device)


def _of_one_dtype(tensors: list[Any], name: str, params: dict[str, Any]) -> list[Any]:
    """An exported graph gets no node for a step that changes nothing."""
    dtype, *others = [tensor.dtype for tensor in tensors if tensor is not None] or [torch.float32]
    for other in others:
        dtype = dtype if other == dtype else torch.promote_types(dtype, other)
    only_adds = name in ("spmv", "spmm", "gspmm", "sddmm", "gsddmm", "add", "segment_sum", "linear")
    inexact = params.get("message") == "div" or params.get("reduce", "sum") != "sum" or params.get("relu")
    if not (dtype.is_floating_point or dtype.is_complex) and (inexact or not only_adds):
        dtype = torch.float64
    return [tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype) for tensor in tensors]


def _require_shapes(name: str, shape: Any, operands: list[Any]) -> None:
    """The ops take the matrix's shape from their operands, so they would not notice these."""
    if name == "linear" and operands[0].shape[-1:] != shape[1:]:
        raise InputError(f"X must have shape (..., {shape[1]}), got {tuple(operands[0].shape)}")
    axes = _AXES.get(name, (1,) * (name in _SEGMENTS))
    if len(operands) < len(axes):
        raise InputTypeError(f"{name} takes {len(axes)} operands, got {len(operands)}")
    for n, (axis, operand) in enumerate(zip(axes, operands, strict=False), start=1):
        if operand.shape[:1] != (shape[axis],) or (name == "spmv" and operand.dim() > 1):
            wanted = f"({shape[axis]},{'' if name == 'spmv' else ' ...'})"
            raise InputError(f"operand {n} of {name} must have shape {wanted}, got {tuple(operand.shape)}")


@torch.compiler.assume_constant_result
def _make_index(structure: Any, device: str) -> None:
    """A compiler runs this and does not trace it. It then takes the tensor as it would any attribute."""
    structure.pattern.require_matrix("a product")
    if device not in structure.tensors:
        with _disable_current_modes(), torch.inference_mode(False):
            structure.tensors[device] = index_of(replace(structure, tensors={}), device)  # shares the kernels


@torch.compiler.assume_constant_result
def _make_values(valued: Any, device: str) -> None:
    if device not in valued.tensors:
        with _disable_current_modes(), torch.inference_mode(False):
            valued.tensors[device] = numpy_to_torch(on_host(valued.stored)).to(device)
