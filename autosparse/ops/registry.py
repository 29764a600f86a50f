"""The registry of operator definitions, and operators with their parameters bound."""

from __future__ import annotations

import functools
import inspect
import json
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from autosparse.concurrency.lazy import cached_property
from autosparse.errors import InputError, InputTypeError
from autosparse.matrix.pattern import MatrixSize
from autosparse.ops.formulas import Formula, Shape, formula_from_json
from autosparse.ops.terms import VALUE, Operand, term_from_json

Space = str | os.PathLike[str] | dict[str, Any] | None

# Kernels, `tune` and `compile` use these names, so an operand or parameter cannot.
_RESERVED = {
    *("values", "left", "right", "total", "count", "out", "width", "dtype", "format", "target", "threads"),
    *("db", "config", "budget", "trials", "space", "seed", "sampler", "expected_calls", "op", "A", "formula"),
}


@dataclass(frozen=True)
class Operator:
    """An operator with its parameters bound. It is plain data, and two that compute the same are equal."""

    name: str
    formula: Formula = field(compare=False, repr=False)
    operands: tuple[Operand, ...] = field(compare=False, repr=False)  # those that a call passes
    required: int = field(compare=False, repr=False)  # how many of those are not optional
    params: Mapping[str, Any] = field(repr=False)  # as the log has them
    space: Space = field(default=None, compare=False, repr=False)  # None for a shipped one
    written: str = field(default="", compare=False, repr=False)  # how the user wrote it, if not by its name
    text: str = field(init=False)  # all that it computes

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", f"{list(self.operands)} {self.formula}")

    def __hash__(self) -> int:
        return hash(self.text)

    @property
    def label(self) -> str:
        """What error messages call it."""
        return self.written or self.name

    @cached_property
    def reads_values(self) -> bool:
        return VALUE.name in self.formula.operands

    def bind(self, count: int) -> Operator:
        """Return this operator, so that it can stand in for a `Definition`."""
        assert count == len(self.operands)
        return self

    def written_as(self, expression: str, label: str) -> Operator:
        """Return the same operator, for a user who wrote this expression and gave one operand no name."""
        [operand] = self.operands
        labelled = Operand(operand.name, operand.index, scalar=operand.scalar, label=label)
        return replace(self, operands=(labelled,), written=expression)

    def features(self, size: MatrixSize, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        """Check the operands' shapes against the matrix, and return their feature axes."""
        return {o.name: self.formula.features(o, shapes[o.name], size) for o in self.operands}

    def result_shape(self, size: MatrixSize, shapes: Mapping[str, Shape], value_features: Shape) -> Shape:
        """Check the operands' shapes, and return the result's."""
        features = self.features(size, shapes) | {VALUE.name: value_features}
        return self.formula.result_shape(self.formula.result_features(features), shapes, size)

    @cached_property
    def json(self) -> str:
        """The operator as text that `operator_from_json` reads, in any process."""
        fields = {
            "name": self.name,
            "params": self.params,
            "formula": self.formula.to_json(),
            "operands": [operand.to_json() for operand in self.operands],
            "required": self.required,
            "space": self.space,
            "written": self.written,
        }
        return json.dumps(fields, default=_described)


@functools.lru_cache(maxsize=256)
def operator_from_json(text: str) -> Operator:
    fields = json.loads(text)
    fields["formula"] = formula_from_json(fields["formula"])
    fields["operands"] = tuple(map(term_from_json, fields["operands"]))
    return Operator(**fields)


def formula_text(formula: Formula) -> str:
    """Return a formula as the log keys it."""
    return "; ".join(f"{name}={term}" for name, term in formula.terms.items())


class Definition:
    """A function from operands and parameters to a formula. An operand with a default is optional."""

    def __init__(self, function: Callable[..., Formula], operands: tuple[Operand, ...], space: Space) -> None:
        self.name, self.operands = function.__name__, operands
        self.function, self._space = function, space
        self.is_built_in = str(function.__module__).startswith(f"{__package__}.")
        parameters = list(inspect.signature(function).parameters.values())
        names = [parameter.name for parameter in parameters[: len(operands)]]
        if names != (wanted := [operand.name for operand in operands]):
            raise InputError(f"the first parameters of {self.name} must be {wanted}, got {names}")
        if taken := _RESERVED.intersection(parameter.name for parameter in parameters):
            raise InputError(f"{min(taken)!r} cannot name an operand or parameter: autosparse uses it")
        self.required = sum(p.default is p.empty for p in parameters[: len(operands)])
        self.defaults = {p.name: p.default for p in parameters[len(operands) :]}
        self._cached_bind = functools.lru_cache(maxsize=64, typed=True)(self._bind)
        self._without_params: dict[
            int, Operator
        ] = {}  # without parameters, for calls that count microseconds

    def bind(self, count: int, /, **params: Any) -> Operator:
        """Return the operator for this many operands and these parameters.

        Built-in operators are cached. A user's function may change, so it is traced again at each call.
        """
        if not params and count in self._without_params:
            return self._without_params[count]
        plain = self.is_built_in and all(
            isinstance(value, str | int | float | None) for value in params.values()
        )
        op = (self._cached_bind if plain else self._bind)(count, **params)
        if plain and not params:
            return self._without_params.setdefault(count, op)
        return op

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
        formula = self.function(*operands, **params)
        if not isinstance(formula, Formula):
            raise InputTypeError(f"{self.name} must return a formula, got {type(formula).__name__}")
        if unknown := formula.operands.keys() - {VALUE.name, *(operand.name for operand in operands)}:
            raise InputError(f"{self.name} reads {min(unknown)}, which is not among its operands")
        # No parameter affects the schedule of moving entries, and the log has a second matrix's fingerprint.
        keyed = {} if formula.moves_entries or formula.has_second_matrix else params
        described = {name: _described(v) for name, v in keyed.items() if v is not None and not callable(v)}
        # A user may redefine a name with other math, so the formula is a part of the log's key.
        if not self.is_built_in or any(map(callable, keyed.values())):
            described["formula"] = formula_text(formula)
        return Operator(self.name, formula, operands, self.required, described, self._space)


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
    """Return the value if it is one of the choices, and otherwise raise an error that names the parameter."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be a function or one of {', '.join(choices)}; got {value!r}")
    return value


def _described(value: Any) -> Any:
    """Return a parameter in a form that JSON can hold."""
    value = value.item() if isinstance(value, np.generic) else value
    is_plain = isinstance(value, str | int) or (isinstance(value, float) and np.isfinite(value))
    return value if is_plain else str(value)
