"""The pass that finds products and convolutions with constant sparse weights."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from autosparse.backends.codegen.compiler import tvm
from autosparse.dispatch.usage import WorkloadCost
from autosparse.dtypes import FLOATS
from autosparse.ops import linear, spmm, spmv
from autosparse.records.location import Database
from autosparse.relax.convolution import ConvolutionCall, is_covered
from autosparse.relax.emitting import RelaxCall
from autosparse.relax.linking import constant_of, dtype_of, link, relax, shape_of
from autosparse.relax.operand import Sparse
from autosparse.search.portfolio import tune_together

# The operations that may lie between a constant and its use: transposes, masks, casts and reshapes.
_FOLDS: dict[str, Callable[..., np.ndarray]] = {
    "relax.permute_dims": lambda call, a: a.transpose(call.attrs.axes and [int(n) for n in call.attrs.axes]),
    "relax.multiply": lambda call, a, b: a * b,
    "relax.reshape": lambda call, a: a.reshape(shape_of(call)),
    "relax.astype": lambda call, a: a.astype(dtype_of(call)),
}


@tvm.transform.module_pass(opt_level=0)
class Sparsify:
    """Give a kernel to each product or conv2d with a constant of at most `max_density`, with bias and ReLU.

    The kernels are the best in the log. With a `budget` of seconds, they are tuned first.
    """

    def __init__(
        self,
        *,
        budget: float | None = None,
        max_density: float = 0.35,
        target: str = "cpu",
        threads: int | None = None,
        db: Database = None,
    ) -> None:
        self._budget, self._max_density, self._where, self._db = budget, max_density, (target, threads), db

    def transform_module(self, module: Any, context: Any) -> Any:
        functions = {name: f for name, f in module.functions_items() if isinstance(f, relax.Function)}
        products = {name: self._products(_Bindings(function)) for name, function in functions.items()}
        if self._budget is not None:
            calls = [
                call for found in products.values() for call in found.values() if isinstance(call, RelaxCall)
            ]
            tune_together([WorkloadCost(c.workload, c.pin, _work(c)) for c in calls], self._budget, self._db)
        builder = relax.BlockBuilder(module)
        for name, function in functions.items():
            if products[name]:
                rewritten = _Rewriter(module, products[name], self._db).visit_expr(function)
                builder.update_func(name, relax.analysis.remove_all_unused(rewritten))
        return link(builder.get())

    def _products(self, bindings: _Bindings) -> dict[Any, RelaxCall | ConvolutionCall]:
        """Return the sparse products, by the variable that each one's result is bound to."""
        found: dict[Any, RelaxCall | ConvolutionCall] = {}
        for variable, value in bindings.values.items():
            is_convolution = _op_of(value) == "relax.nn.conv2d" and is_covered(value)
            if is_convolution and (weight := self._sparse(bindings.constant(value.args[1]), 4)) is not None:
                end, bias, relu = bindings.epilogue(variable, [(len(weight), 1, 1), (1, len(weight), 1, 1)])
                found[end] = ConvolutionCall.of(value, weight, bias, relu, *self._where)
            if _op_of(value) != "relax.matmul" or value.ty.shape is None:
                continue
            left, right = value.args
            if {dtype_of(left), dtype_of(right)} != {dtype_of(value)} or dtype_of(value) not in FLOATS:
                continue
            if (weight := self._sparse(bindings.constant(right))) is not None and _has_known_size(left, -1):
                end, bias, relu = bindings.epilogue(variable, [weight.shape[1:]])
                operands = [left] if bias is None else [left, bias]
                op, matrix = linear.linear.bind(len(operands), relu=relu), Sparse.constant(weight.T)
                found[end] = RelaxCall.of(op, matrix, operands, *self._where)
            elif (
                (weight := self._sparse(bindings.constant(left))) is not None
                and right.ty.ndim <= 2
                and _has_known_size(right, 0)
            ):
                op = (spmm.spmm if right.ty.ndim == 2 else spmv.spmv).bind(1)
                found[variable] = RelaxCall.of(op, Sparse.constant(weight), [right], *self._where)
        return found

    def _sparse(self, weight: np.ndarray | None, axes: int = 2) -> np.ndarray | None:
        if weight is None or weight.ndim != axes or not weight.size:
            return None
        return weight if np.count_nonzero(weight) <= self._max_density * weight.size else None


class _Bindings:
    """The value that is bound to each variable of a function, and the uses of each variable."""

    def __init__(self, function: Any) -> None:
        self.values = dict(relax.analysis.get_var2val(function).items())
        self._reader: dict[Any, Any] = {}
        self._reads: Counter[Any] = Counter()
        relax.analysis.post_order_visit(function, self._note)
        for variable, value in self.values.items():
            self._reader |= dict.fromkeys(getattr(value, "args", ()), variable)

    def _note(self, expr: Any) -> None:
        if isinstance(expr, relax.Var):
            self._reads[expr] += 1

    def constant(self, expr: Any) -> np.ndarray | None:
        """Return the expression's value if it folds to a constant array."""
        if isinstance(expr, tvm.ir.GenericConst):
            return expr.value.numpy() if hasattr(expr.value, "numpy") else None
        if isinstance(expr, relax.Var):
            return self.constant(self.values[expr]) if expr in self.values else None
        if (fold := _FOLDS.get(_op_of(expr))) is None:
            return None
        arrays = [
            self.constant(argument) for argument in expr.args if not isinstance(argument, relax.ShapeExpr)
        ]
        return None if any(array is None for array in arrays) else fold(expr, *arrays)

    def epilogue(self, end: Any, bias_shapes: list[tuple[int, ...]]) -> tuple[Any, Any, bool]:
        """Absorb the bias and ReLU that follow the product in `end`, if nothing else reads between them.

        Return the last variable absorbed, the bias as a vector or None, and whether there is a ReLU.
        """
        bias = None
        variable, value = self._only_reader(end)
        if _op_of(value) == "relax.add":
            left, right = value.args
            addend = self.constant(right if left.same_as(end) else left)
            if addend is not None and addend.shape in bias_shapes:
                end, bias = variable, constant_of(addend.reshape(-1))
                variable, value = self._only_reader(end)
        if _op_of(value) == "relax.nn.relu":
            return variable, bias, True
        return end, bias, False

    def _only_reader(self, variable: Any) -> tuple[Any, Any]:
        reader = self._reader.get(variable) if self._reads[variable] == 1 else None
        is_local = reader is not None and isinstance(variable, relax.DataflowVar)
        return (reader, self.values[reader]) if is_local else (None, None)


@relax.expr_functor.mutator
class _Rewriter(relax.PyExprMutator):
    def __init__(self, module: Any, products: dict[Any, RelaxCall | ConvolutionCall], db: Database) -> None:
        super().__init__(module)
        self._products, self._db = products, db

    def visit_var_binding_(self, binding: Any) -> None:
        if (call := self._products.get(binding.var)) is None:
            super().visit_var_binding_(binding)
            return
        operands = {name: self.visit_expr(operand) for name, operand in call.operands.items()}
        result = replace(call, operands=operands).emit(self.builder_, self._db)
        self.builder_.emit_normalized(relax.VarBinding(binding.var, result))


def _op_of(expr: Any) -> str:
    return expr.op.name if isinstance(expr, relax.Call) and isinstance(expr.op, tvm.ir.Op) else ""


def _has_known_size(operand: Any, axis: int) -> bool:
    """Return whether this axis of the operand has a known size."""
    return isinstance(operand.ty.shape, relax.ShapeExpr) and isinstance(shape_of(operand)[axis], int)


def _work(call: RelaxCall) -> float:
    return call.workload.pattern.nnz * math.prod(call.workload.signature.result_features)
