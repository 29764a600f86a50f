"""The operators by name, and an operator with its parameters settled."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from autosparse.errors import InputError, InputTypeError
from autosparse.ops.formulas import Formula
from autosparse.ops.structural import Structural
from autosparse.ops.terms import VALUE, Operand

Space = str | os.PathLike[str] | dict[str, Any] | None

# By kernels, and by `tune` and `compile`.
_RESERVED = {
    *("values", "left", "right", "total", "count", "out", "width", "dtype", "format", "target", "threads"),
    *("db", "config", "budget", "trials", "space", "seed", "sampler", "expected_calls", "op", "A", "formula"),
}


@dataclass(frozen=True)
class Operator:
    """Plain data, so it reaches the measuring process. Those that compute alike are equal."""

    name: str
    text: str
    formula: Formula = field(compare=False, repr=False)
    operands: tuple[Operand, ...] = field(compare=False, repr=False)  # those that a call passes
    required: int = field(compare=False, repr=False)  # how many of those are not optional
    params: Mapping[str, Any] = field(hash=False, repr=False)  # as the log has them
    space: Space = field(compare=False, repr=False)  # or None for a shipped one

    @property
    def reads_values(self) -> bool:
        return VALUE.name in self.formula.operands


class Definition:
    """A function from operands and parameters to a formula. An operand with a default is optional."""

    def __init__(self, function: Callable[..., Formula], operands: tuple[Operand, ...], space: Space) -> None:
        self.name, self.operands = function.__name__, operands
        self._function, self._space = function, space
        self.is_built_in = str(function.__module__).startswith(f"{__package__}.")
        parameters = list(inspect.signature(function).parameters.values())
        names = [parameter.name for parameter in parameters[: len(operands)]]
        if names != (wanted := [operand.name for operand in operands]):
            raise InputError(f"the first parameters of {self.name} must be {wanted}, got {names}")
        if taken := _RESERVED.intersection(parameter.name for parameter in parameters):
            raise InputError(f"{min(taken)!r} cannot name an operand or parameter: autosparse uses it")
        self.required = sum(p.default is p.empty for p in parameters[: len(operands)])
        self.defaults = {p.name: p.default for p in parameters[len(operands) :]}
        self._remembered = functools.lru_cache(maxsize=64, typed=True)(self._bind)
        self._usual: dict[int, Operator] = {}  # without parameters, for calls that count microseconds

    def bind(self, count: int, /, **params: Any) -> Operator:
        """The operator for so many operands. Users' functions may change, so they are traced anew."""
        if not params and count in self._usual:
            return self._usual[count]
        plain = self.is_built_in and all(
            isinstance(value, str | int | float | None) for value in params.values()
        )
        op = (self._remembered if plain else self._bind)(count, **params)
        return self._usual.setdefault(count, op) if plain and not params else op

    def _bind(self, count: int, /, **params: Any) -> Operator:
        if not self.required <= count <= len(self.operands):
            names = ", ".join(operand.name for operand in self.operands) or "no operand"
            raise InputTypeError(f"{self.name} takes {names}; got {count} operands")
        if unknown := params.keys() - self.defaults.keys():
            takes = ", ".join(self.defaults) or "none"
            raise InputError(f"{self.name} has no parameter {min(unknown)!r}: it takes {takes}")
        params, operands = self.defaults | params, self.operands[:count]
        if missing := [name for name, value in params.items() if value is inspect.Parameter.empty]:
            raise InputError(f"{self.name} needs the parameter {missing[0]!r}")
        formula = self._function(*operands, **params)
        if not isinstance(formula, Formula):
            raise InputTypeError(f"{self.name} must return a formula, got {type(formula).__name__}")
        if unknown := formula.operands.keys() - {VALUE.name, *(operand.name for operand in operands)}:
            raise InputError(f"{self.name} reads {min(unknown)}, which is not among its operands")
        keyed = {} if isinstance(formula, Structural) else params  # their schedules depend on none
        described = {name: _described(v) for name, v in keyed.items() if v is not None and not callable(v)}
        # A user's name may come to stand for other math, so the formula joins the key.
        if not self.is_built_in or any(map(callable, keyed.values())):
            described["formula"] = "; ".join(f"{name}={term}" for name, term in formula.terms.items())
        text = f"{list(operands)} {formula}"
        return Operator(self.name, text, formula, operands, self.required, described, self._space)


OPERATORS: dict[str, Definition] = {}


def operator(*operands: Operand, space: Space = None) -> Callable[[Callable[..., Formula]], Definition]:
    """Register a function as the operator of its name."""

    def register(function: Callable[..., Formula]) -> Definition:
        taken = OPERATORS.get(function.__name__)
        if taken and taken.is_built_in:
            raise InputError(f"{function.__name__!r} is the name of a built-in operator")
        OPERATORS[function.__name__] = Definition(function, operands, space)
        return OPERATORS[function.__name__]

    return register


def operator_named(name: str) -> Definition:
    if not isinstance(name, str) or name not in OPERATORS:
        raise InputError(f"unknown operator {name!r}: choose from {', '.join(OPERATORS)}")
    return OPERATORS[name]


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be a function or one of {', '.join(choices)}; got {value!r}")
    return value


def _described(value: Any) -> Any:
    """A parameter as JSON holds it."""
    value = value.item() if isinstance(value, np.generic) else value
    is_plain = isinstance(value, str | int) or (isinstance(value, float) and np.isfinite(value))
    return value if is_plain else str(value)
