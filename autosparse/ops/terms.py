"""Arithmetic as data. A Python function that is called on terms leaves a record of what it computes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any, Literal, NoReturn

import numpy as np

from autosparse.errors import InputTypeError

_COMMUTING = ("add", "multiply", "maximum", "minimum", "equal")
_ORDERED = ("subtract", "divide", "power", "less", "less_equal", "where")
_UNARY = ("negative", "absolute", "exp", "log", "sqrt", "tanh")
FUNCTIONS = (*_COMMUTING, *_ORDERED, *_UNARY)  # by NumPy's names; each generator knows them all

_REWRITES: dict[str, Callable[..., Any]] = {
    "greater": lambda a, b: b < a,
    "greater_equal": lambda a, b: b <= a,
    "not_equal": lambda a, b: 1 - (a == b),
    "square": lambda a: a * a,
    "positive": lambda a: a,
    "abs": abs,
    "relu": lambda a: np.maximum(a, 0),
    "sigmoid": lambda a: 1 / (1 + np.exp(-a)),
    "clip": lambda a, low, high: np.minimum(np.maximum(a, low), high),
}


class Term(np.lib.mixins.NDArrayOperatorsMixin):
    """A function of other terms. Those that print alike compute alike.

    >>> x = at_column("x")
    >>> np.maximum(VALUE * x, 0)
    maximum(0.0, multiply(values[entry], x[column]))
    """

    def __init__(self, function: str, *args: Term) -> None:
        self.function, self.args = function, tuple(sorted(args, key=repr) if function in _COMMUTING else args)
        self._text = f"{function}({', '.join(map(repr, self.args))})"

    def sum(self, axis: int = -1) -> Term:
        """The sum over the last feature axis."""
        if axis != -1:
            raise InputTypeError(f"only the last feature axis can be summed, got axis={axis}")
        return Term("sum", self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Term:
        options.pop("out", None)  # from `a += b`
        return _apply(ufunc.__name__ if method == "__call__" else method, args, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Term:
        return _apply(function.__name__, args, options)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, options: Any = None) -> Term:
        return _apply(function.__name__, args, options)

    def __bool__(self) -> NoReturn:
        raise TypeError("its values are not known yet, so use np.where, np.maximum or np.minimum")

    def __repr__(self) -> str:
        return self._text

    def parts(self) -> Iterator[Term]:
        yield self
        for arg in self.args:
            yield from arg.parts()

    @functools.cached_property
    def operands(self) -> dict[str, Operand]:
        return {part.name: part for part in self.parts() if isinstance(part, Operand)}

    def evaluate(self, leaf: Callable[[Term], Any], functions: Mapping[str, Callable[..., Any]]) -> Any:
        """Work out each part once: by `functions` if it has one, and otherwise by `leaf`."""
        known: dict[str, Any] = {}

        def value(term: Term) -> Any:
            if (text := repr(term)) not in known:
                function = functions.get(term.function)
                known[text] = function(*map(value, term.args)) if function else leaf(term)
            return known[text]

        return value(self)

    def in_numpy(self, arrays: Mapping[str, Any]) -> np.ndarray:
        def leaf(term: Any) -> Any:
            return term.value if isinstance(term, Constant) else arrays[term.name]

        with np.errstate(all="ignore"):
            return np.asarray(self.evaluate(leaf, _IN_NUMPY))


class Constant(Term):
    def __init__(self, value: float) -> None:
        super().__init__("constant")
        self.value = float(value)
        self._text = repr(self.value)


Index = Literal["row", "column", "entry", "cell", "kernel"]


class Operand(Term):
    """An array's features at an entry's row, column or own number, or a value that the kernel has."""

    def __init__(self, name: str, index: Index, *, scalar: bool = False) -> None:
        super().__init__("operand")
        self.name, self.index, self.scalar = name, index, scalar
        self._text = name if index == "kernel" else f"{name}[{index}]"

    @property
    def length(self) -> Term:
        """The size of the last feature axis, which must be the one that is summed."""
        return Term("length", self)


def at_row(name: str, *, scalar: bool = False) -> Operand:
    """An operand with features for each row of the matrix, or with one number if `scalar`."""
    return Operand(name, "row", scalar=scalar)


def at_column(name: str, *, scalar: bool = False) -> Operand:
    """An operand with features for each column."""
    return Operand(name, "column", scalar=scalar)


def at_entry(name: str, *, scalar: bool = False) -> Operand:
    """An operand with features for each entry, in the order of `coords`."""
    return Operand(name, "entry", scalar=scalar)


VALUE = at_entry("values")  # the matrix's own
LEFT, RIGHT, TOTAL, COUNT = (Operand(name, "kernel") for name in ("left", "right", "total", "count"))


def as_term(value: Any) -> Term:
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, Term | Real):
        raise InputTypeError(f"a formula can hold its operands and real numbers, got {type(value).__name__}")
    return value if isinstance(value, Term) else Constant(float(value))


def trace(name: str, function: Any, *args: Term) -> Term:
    """What a user's function computes from these terms."""
    try:
        return as_term(function(*args))
    except (TypeError, AttributeError) as error:
        raise InputTypeError(
            f"{name} cannot be traced as a function of {len(args)} values: {error}"
        ) from None


def _apply(name: str, args: Any, options: Any) -> Term:
    if name == "sum":
        return args[0].sum(*args[1:], **(options or {}))
    if options or name not in (*FUNCTIONS, *_REWRITES):
        raise InputTypeError(f"a kernel has no {name}: it has {', '.join([*FUNCTIONS, *_REWRITES])}")
    terms = list(map(as_term, args))
    if name == "power" and isinstance(terms[1], Constant) and terms[1].value in range(1, 9):
        return functools.reduce(lambda a, b: Term("multiply", a, b), terms[:1] * int(terms[1].value))
    return _REWRITES[name](*terms) if name in _REWRITES else Term(name, *terms)


def _as_numbers(comparison: np.ufunc) -> Callable[..., Any]:
    return lambda a, b: comparison(a, b).astype(np.float64)


_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in FUNCTIONS},
    **{name: _as_numbers(getattr(np, name)) for name in ("less", "less_equal", "equal")},
    "sum": lambda a: a.sum(-1, keepdims=True),
    "length": lambda a: a.shape[-1],
}
