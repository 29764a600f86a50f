"""The op's gradient: the steps that `ops.backward` derives, each run by the op itself or by torch.

So a gradient runs on tuned kernels, and has a gradient of its own.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autosparse.ops import OPERATORS
from autosparse.ops.backward import GRADIENT, LENGTH, ONES, RESULT, KernelStep, backward_of
from autosparse.ops.derived import operator_for
from autosparse.ops.registry import Operator, operator_from_json
from autosparse.ops.terms import FUNCTIONS, VALUE, Constant, Term
from autosparse.torch.library import LIBRARY
from autosparse.torch.ops import Matrix, apply

_SPMV, _SPMM, _LINEAR = (OPERATORS[name].bind(1).json for name in ("spmv", "spmm", "linear"))
_DOT, _SUM = (OPERATORS["gsddmm"].bind(2, message=message).json for message in ("dot", "add"))
_THROUGH_RELU = f"where(less(0, {RESULT}[row]), {GRADIENT}[row], 0)"


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    pattern, rows, cols, transposed, text, values, operands, _ = inputs
    op = operator_from_json(text)
    ctx.op, ctx.placement = op, (rows, cols, transposed)
    reads_result = not op.formula.fills_cells and backward_of(op).reads_result
    ctx.save_for_backward(output if reads_result else None, values, *operands, *pattern)


def _backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    op, (result, values, *tensors) = ctx.op, ctx.saved_tensors
    operands, pattern = tensors[: len(op.operands)], tensors[len(op.operands) :]
    matrix, (*_, wants_values, wants_operands, _) = Matrix(pattern, *ctx.placement), ctx.needs_input_grad
    if op.formula.fills_cells:
        by_values = _at_entries(matrix, gradient).sum_to_size(values.shape) if wants_values else None
        by_operands = [gradient.sum_to_size(operands[0].shape) if wants_operands[0] else None]
    else:
        backward = _BackwardPass(matrix, op, values, operands, result, gradient)
        by_values = backward.gradient_of(VALUE.name) if wants_values else None
        wanted = zip(op.operands, wants_operands, strict=True)
        by_operands = [backward.gradient_of(operand.name) if wants else None for operand, wants in wanted]
    by_operands = list(map(_like, by_operands, operands))
    return [None] * len(pattern), None, None, None, None, _like(by_values, values), by_operands, None


torch.library.register_autograd(apply, _backward, setup_context=_remember, lib=LIBRARY)


class _BackwardPass:
    """Runs the steps that are needed, each once.

    Every array here has the axes [lines, *outer features, last feature], so that all broadcast together.
    """

    def __init__(
        self, matrix: Matrix, op: Operator, values: Any, operands: Sequence[Any], result: Any, gradient: Any
    ) -> None:
        self._matrix, self._formula, self._plan = matrix, op.formula, backward_of(op)
        self._given = {operand.name: tensor for operand, tensor in zip(op.operands, operands, strict=True)}
        self._given[VALUE.name] = values
        self._float = torch.promote_types(gradient.dtype.to_real(), torch.float32)
        read = {name: self._given[name] for name in self._formula.operands if self._given[name] is not None}
        lines_first = {name: self._lines_first(name, tensor) for name, tensor in read.items()}
        features = {name: tuple(tensor.shape[1:]) for name, tensor in lines_first.items()}
        *self._outer, self._summed, self._inner = self._formula.extents(features)

        # Half precision cannot tell which message is a row's maximum, so that is found again in float32.
        dtype = gradient.dtype if self._formula.adds else self._float
        self._arrays: dict[str, Any] = {VALUE.name: None}
        for name, tensor in lines_first.items():
            *outer, summed, inner = self._formula.aligned(name, features[name])
            tensor = tensor.conj() if tensor.is_complex() else tensor
            if name != VALUE.name or not self._formula.is_product:  # a product's own values stay packed
                tensor = tensor.to(gradient.device, dtype)
            self._arrays[name] = self._with_all_axes(tensor, (*outer, summed * inner))
        if result is not None and result.dtype != dtype:
            result = matrix.apply(
                op.json, _cast(values, dtype), *(_cast(tensor, dtype) for tensor in operands)
            )
        for name, tensor in ((GRADIENT, gradient), (RESULT, result)):
            if tensor is not None:
                tensor = self._lines_first(name, tensor).to(dtype)
                self._arrays[name] = self._with_all_axes(tensor, (*self._outer, self._inner))

    def gradient_of(self, name: str) -> Any:
        """Return the gradient of an operand or of the values, or None if the result does not depend on it."""
        if name not in self._plan.gradients:
            return None
        like, formula = self._arrays[name], self._formula
        width = self._summed if name in formula.summed else self._inner if name in formula.spread else 1
        parts = [self._summed_to(step, like, width) for step in self._plan.gradients[name]]
        total = functools.reduce(operator.add, parts)
        return (total.T if self._is_turned(name) else total).reshape(self._given[name].shape)

    def _summed_to(self, name: str, like: Any, width: int) -> Any:
        step = self._plan.steps.get(name)
        if (
            isinstance(step, KernelStep)
            and step.formula.per_entry
            and like.shape[-1] == 1 < self._width_of(step)
        ):
            array, width = self._run(step.summed), 1  # so no entry's features are stored
        else:
            array = self._array(name)
        return array.expand(array.shape[0], *self._outer, width).sum_to_size(like.shape)

    def _width_of(self, step: Any) -> int:
        arrays = [self._array(name) for name in step.formula.spread]
        return max([1, *(array.shape[-1] for array in arrays if array is not None)])

    def _array(self, name: str) -> Any:
        if name not in self._arrays:
            self._arrays[name] = self._compute(name)
        return self._arrays[name]

    def _compute(self, name: str) -> Any:
        gradient = self._arrays[GRADIENT]
        if name in (ONES.name, LENGTH.name):
            shape = self._matrix.size.rows, *[1] * (gradient.dim() - 1)
            if name == ONES.name:
                return gradient.new_ones(shape, dtype=self._float)
            return gradient.new_full(shape, self._summed)
        step = self._plan.steps[name]
        return self._run(step) if isinstance(step, KernelStep) else self._in_torch(step)

    def _in_torch(self, term: Term) -> Any:
        gradient = self._arrays[GRADIENT]

        def leaf(part: Any) -> Any:
            if isinstance(part, Constant):
                return gradient.new_full((), part.value)
            return gradient.new_ones(()) if (array := self._array(part.name)) is None else array

        if repr(term) == _THROUGH_RELU:  # in one pass, where the general way takes four
            return torch.ops.aten.threshold_backward(gradient, self._arrays[RESULT], 0)
        return term.evaluate(leaf, _IN_TORCH)

    def _run(self, step: KernelStep) -> Any:
        if self._matrix.transposed and step.formula.per_entry and not step.formula.normalizes_rows:
            step = step.on_transpose  # whose entries are the likelier to be in the caller's order
        formula, matrix = step.formula, self._matrix.T if step.transposed else self._matrix
        arrays = {name: self._array(name) for name in formula.operands}
        if step.factors and _is_one_number(values := arrays[step.factors[0]]):
            return self._product(matrix, values, arrays[step.factors[1]])
        op, names = operator_for(formula)
        if self._arrays[GRADIENT].is_complex():
            return _complex_dots(matrix, *(arrays[name] for name in names))
        keeps_last = any(a is not None and a.shape[-1] != 1 for a in map(arrays.get, formula.spread))
        for name, array in arrays.items():
            if array is not None and name not in formula.summed and not keeps_last:
                arrays[name] = array.squeeze(-1)
        if (values := arrays.get(VALUE.name)) is not None and _is_one_number(values):
            values = values.reshape(values.shape[0])
        result = matrix.apply(op.json, values, *(arrays[name] for name in names))
        return self._with_all_axes(result, (*result.shape[1:], *([] if keeps_last else [1])))

    def _product(self, matrix: Matrix, values: Any, dense: Any) -> Any:
        """Run a plain product as the operator that users tune."""
        values = None if values is None else values.reshape(values.shape[0])
        if _is_one_number(dense):
            result = matrix.apply(_SPMV, values, dense.reshape(dense.shape[0]))
            return result.reshape(result.shape[0], *dense.shape[1:])
        if self._formula.features_first:
            return matrix.apply(_LINEAR, values, dense.T).T
        return matrix.apply(_SPMM, values, dense)

    def _is_turned(self, name: str) -> bool:
        operand = self._formula.operands.get(name)
        return self._formula.features_first and (operand is None or operand.index == "column")

    def _lines_first(self, name: str, tensor: Any) -> Any:
        if not self._is_turned(name):
            return tensor
        return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1]).T

    def _with_all_axes(self, tensor: Any, features: tuple[int, ...]) -> Any:
        shape = tensor.shape[0], *[1] * (len(self._outer) + 1 - len(features)), *features
        return tensor if tensor.shape == shape else tensor.reshape(shape)


def _is_one_number(array: Any) -> bool:
    return array is None or all(size == 1 for size in array.shape[1:])


def _cast(tensor: Any, dtype: Any) -> Any:
    return None if tensor is None else tensor.to(dtype)


def _like(gradient: Any, tensor: Any) -> Any:
    if gradient is None:
        return None
    return (gradient if tensor.is_complex() else gradient.real).to(tensor.device, tensor.dtype)


def _complex_dots(matrix: Matrix, U: Any, V: Any) -> Any:
    """Return `(U[row] * V[column]).sum(-1)` by two real dot products. Only products take complex numbers."""

    def real_part(left: Any) -> Any:
        sides = (torch.view_as_real(side.resolve_conj()).flatten(-2) for side in (left, V.conj()))
        return matrix.apply(_DOT, None, *sides).unsqueeze(-1)

    return torch.complex(real_part(U), real_part(-1j * U))


def _at_entries(matrix: Matrix, dense: Any) -> Any:
    """Return each entry's cell of a dense tensor, whose last two axes are the matrix's."""
    rows, cols = (torch.arange(side, device=dense.device) for side in matrix.size[:2])
    return dense.flatten(-2)[..., matrix.apply(_SUM, None, rows * matrix.size.cols, cols)]


def _as_numbers(comparison: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: comparison(a, b).to(torch.result_type(a, b))


_IN_TORCH: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in FUNCTIONS if name != "power"},
    "power": torch.pow,
    "less": _as_numbers(torch.lt),
    "less_equal": _as_numbers(torch.le),
    "equal": _as_numbers(torch.eq),
    "where": lambda test, a, b: torch.where(test != 0, a, b),
    "sum": lambda a: a.sum(-1, keepdim=True),
}
