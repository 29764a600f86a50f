"""Solving with a triangle of a sparse matrix."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

from autosparse.api.products import in_row_order, require_numbers_on_host
from autosparse.errors import InputError
from autosparse.matrix.pattern import Pattern
from autosparse.ops import OPERATORS, Operator
from autosparse.runtime.call import Call, host_call
from autosparse.runtime.call_cache import CallCache
from autosparse.runtime.operands import ArrayType, Operands
from autosparse.runtime.values import Values
from autosparse.schedule.signature import Signature


@functools.lru_cache(typed=True)
def triangular_solve(lower: bool, unit_diagonal: bool) -> Operator:
    return OPERATORS["solve_triangular"].bind(1, lower=lower, unit_diagonal=unit_diagonal)


def solve_calls(pattern: Pattern, values: Values, solver_for: Callable[[Signature], Any]) -> CallCache:
    """Return the cache of one matrix's solves. Its values are packed once for each solver."""
    packed: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def prepare(op: Operator, types: list[ArrayType]) -> Call:
        require_square(pattern)
        require_numbers_on_host("A", values, op.label)
        operands = Operands.of(op, pattern, values, types)
        if operands.target != "cpu":
            raise InputError(f"{op.label} runs only on the CPU, and b is on {operands.target}")
        dtype, shape = op.formula.result_dtype(values.dtype, operands.dtypes.values()), operands.result_shape
        solver = solver_for(Signature.routine(op, dtype, math.prod(shape[1:])))
        if solver not in packed:
            packed[solver] = solver.pack(in_row_order(pattern, values, solver.dtype))
        program, dtypes = solver.program(packed[solver], shape), (solver.dtype, solver.dtype, dtype)
        return host_call(program, lambda: program, operands.types, shape, dtypes, operands.in_torch)

    return CallCache(prepare)


def require_square(pattern: Pattern) -> None:
    if pattern.tensor_shape != (pattern.shape[0],) * 2:
        raise InputError(f"A must be square for solve_triangular, got shape {pattern.tensor_shape}")
