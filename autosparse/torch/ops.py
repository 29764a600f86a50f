"""`torch.ops.autosparse.apply`, the one op that runs every operator. Its formula comes as text."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from autosparse.dtypes import numpy_dtype
from autosparse.errors import InputError
from autosparse.matrix.pattern import MatrixSize
from autosparse.ops import OPERATORS
from autosparse.ops.registry import Operator, operator_from_json
from autosparse.torch import device_graphs
from autosparse.torch.graphs import kernels_for
from autosparse.torch.library import define
from autosparse.torch.params import params_from_json


class Matrix(NamedTuple):
    """The op's arguments that say where the entries are. `graphs` describes the pattern."""

    pattern: list[Any]
    rows: int  # of the pattern, before any transposing
    cols: int
    transposed: bool = False

    @property
    def T(self) -> Matrix:
        return Matrix(self.pattern, self.rows, self.cols, not self.transposed)

    @property
    def size(self) -> MatrixSize:
        nnz = self.pattern[-1].shape[-1]
        return (
            MatrixSize(self.cols, self.rows, nnz)
            if self.transposed
            else MatrixSize(self.rows, self.cols, nnz)
        )

    def apply(self, operator: str, values: Any, *operands: Any) -> Any:
        """Run the operator that has this `json`. `values` of None are ones."""
        return apply(
            self.pattern, self.rows, self.cols, self.transposed, operator, values, list(operands), ""
        )


def _empty_result(
    pattern: list[Any],
    rows: int,
    cols: int,
    transposed: bool,
    operator: str,
    values: Any,
    operands: Sequence[Any],
    params: str,
) -> Any:
    op = operator_from_json(operator)
    shapes = {
        operand.name: tuple(tensor.shape) for operand, tensor in zip(op.operands, operands, strict=True)
    }
    value_features = () if values is None else tuple(values.shape[1:])
    shape = op.result_shape(Matrix(pattern, rows, cols, transposed).size, shapes, value_features)
    value_dtype = None if values is None else numpy_dtype(values.dtype)
    dtype = op.formula.result_dtype(value_dtype, [numpy_dtype(tensor.dtype) for tensor in operands])
    arrays = [*operands, *([] if values is None else [values]), pattern[0]]
    like = next((tensor for tensor in arrays[:-1] if tensor.device.type != "cpu"), arrays[0])
    return like.new_empty(shape, dtype=getattr(torch, dtype.name))


@define(
    "(Tensor[] pattern, SymInt rows, SymInt cols, bool transposed, str operator, Tensor? values,"
    " Tensor[] operands, str params) -> Tensor",
    _empty_result,
)
def apply(
    pattern: list[Any],
    rows: int,
    cols: int,
    transposed: bool,
    operator: str,
    values: Any,
    operands: Sequence[Any],
    params: str,
) -> Any:
    """`params` is empty, or else those that torch.compile traced a user's operator with."""
    op = operator_from_json(operator)
    if params:
        _require_same_formula(op, params)
    operands = [tensor.detach() if tensor.requires_grad else tensor for tensor in operands]
    inputs = [values, *operands] if values is not None and op.reads_values else operands
    if device_graphs.covers(pattern, inputs):
        return device_graphs.run(pattern, rows, cols, transposed, op, inputs)
    return kernels_for(pattern, rows, cols, transposed, values).run(op, operands)


def _require_same_formula(op: Operator, params: str) -> None:
    """torch.compile cannot see what a user's operator reads, such as a global, so it is traced again."""
    if OPERATORS[op.name].bind(len(op.operands), **_parsed(params)) != op:
        raise InputError(
            f"{op.name} computes something else than when it was compiled: "
            "make what changes a parameter of it, or call torch.compiler.reset()"
        )


_parsed = functools.lru_cache(maxsize=256)(params_from_json)
