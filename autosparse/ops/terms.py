"""Arithmetic as data. Calling a Python function on terms traces it into an expression tree."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any, Literal, NoReturn

import numpy as np

from autosparse.concurrency.lazy import cached_property
from autosparse.errors import InputTypeError

_COMMUTING = ("add", "multiply", "maximum", "minimum", "equal")
_ORDERED = ("subtract", "divide", "power", "less", "less_equal", "where")
_UNARY = ("negative", "absolute", "exp", "log", "sqrt", "tanh")
FUNCTIONS = (*_COMMUTING, *_ORDERED, *_UNARY)  # by NumPy's names; every back end implements them all
_ARITY = {**dict.fromkeys(_UNARY, 1), "where": 3}  # the others take two arguments

_REWRITES: dict[str, Callable[..., Any]] = {
    "greater": lambda a, b: np.less(b, a),
    "greater_equal": lambda a, b: np.less_equal(b, a),
    "not_equal": lambda a, b: 1 - (a == b),
    "square": lambda a: a * a,
    "positive": lambda a: a,
    "relu": lambda a, inplace=False: np.maximum(a, 0),
    "sigmoid": lambda a: 1 / (1 + np.exp(-a)),
    "clip": lambda a, min=None, max=None: _clipped(a, min, max),
    "sum": lambda a, axis=-1, dim=-1: a.sum(axis, dim=dim),
}
_TORCH_NAMES = {
    "abs": "absolute",
    "neg": "negative",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "pow": "power",
    "clamp": "clip",
}


class Term(np.lib.mixins.NDArrayOperatorsMixin):
    """A node of an expression tree: a function applied to other terms. Terms that print alike are equal.

    >>> x = at_column("x")
    >>> np.maximum(VALUE * x, 0)
    maximum(0, multiply(values[entry], x[column]))
    """

    def __init__(self, function: str, *args: Term) -> None:
        self.function, self.args = function, tuple(sorted(args, key=repr) if function in _COMMUTING else args)
        self._text = f"{function}({', '.join(map(repr, self.args))})"

    def sum(self, axis: int = -1, *, dim: int = -1) -> Term:
        """Return the sum over the last feature axis."""
        if (axis, dim) != (-1, -1):
            raise InputTypeError(f"only the last feature axis can be summed, got axis {max(axis, dim)}")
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
        raise InputTypeError("a term's values are not known yet, so use np.where, np.maximum or np.minimum")

    def __repr__(self) -> str:
        return self._text

    def parts(self) -> Iterator[Term]:
        """Yield this term and all of its subterms."""
        yield self
        for arg in self.args:
            yield from arg.parts()

    @cached_property
    def operands(self) -> dict[str, Operand]:
        return {part.name: part for part in self.parts() if isinstance(part, Operand)}

    @property
    def has_sum(self) -> bool:
        return any(part.function == "sum" for part in self.parts())

    def substitute(self, *pairs: tuple[Term, Any]) -> Term:
        """Return this term with each occurrence of a pair's first term replaced by its second."""
        replacements = {repr(old): as_term(new) for old, new in pairs}

        def replaced(term: Term) -> Term:
            if repr(term) in replacements:
                return replacements[repr(term)]
            return Term(term.function, *map(replaced, term.args)) if term.args else term

        return replaced(self)

    def as_function(self, *parameters: Term) -> Callable[..., Term]:
        """Return a function that puts its arguments in place of these parameters."""
        return lambda *arguments: self.substitute(*zip(parameters, arguments, strict=True))

    def to_json(self) -> Any:
        """Return the term as nested lists, which `term_from_json` reads."""
        return [self.function, *(arg.to_json() for arg in self.args)]

    def evaluate(self, leaf: Callable[[Term], Any], functions: Mapping[str, Callable[..., Any]]) -> Any:
        """Evaluate each subterm once, with its entry in `functions` or else with `leaf`."""
        known: dict[str, Any] = {}

        def value(term: Term) -> Any:
            if (text := repr(term)) not in known:
                function = functions.get(term.function)
                known[text] = function(*map(value, term.args)) if function else leaf(term)
            return known[text]

        return value(self)

    def in_numpy(self, arrays: Mapping[str, Any]) -> np.ndarray:
        """Evaluate the term in NumPy, with the operands given by name."""

        def leaf(term: Any) -> Any:
            return term.value if isinstance(term, Constant) else arrays[term.name]

        with np.errstate(all="ignore"):
            return np.asarray(self.evaluate(leaf, _IN_NUMPY))


class Constant(Term):
    """A number in a term."""

    def __init__(self, value: float) -> None:
        super().__init__("constant")
        is_integer = isinstance(value, int) and abs(value) < 2**63  # 2.0 makes integers floats, as in NumPy
        self.value = int(value) if is_integer else float(value)
        self._text = repr(self.value)

    def to_json(self) -> Any:
        return self.value


Index = Literal["row", "column", "entry", "shared", "cell", "kernel"]


class Operand(Term):
    """An array's features at an entry's row, column or own number, or a value that the kernel supplies.

    A "shared" array has one line, which every entry reads.
    """

    def __init__(self, name: str, index: Index, *, scalar: bool = False, label: str = "") -> None:
        super().__init__("operand")
        self.name, self.index, self.scalar = name, index, scalar
        self.label = label or name  # what error messages call it
        self._text = name if index == "kernel" else f"{name}[{index}]"

    @property
    def length(self) -> Term:
        """The size of the last feature axis, which must be the one that is summed."""
        return Term("length", self)

    def to_json(self) -> Any:
        return {"name": self.name, "index": self.index, "scalar": self.scalar, "label": self.label}


def at_row(name: str, *, scalar: bool = False) -> Operand:
    """Return an operand with features for each row of the matrix, or with one number if `scalar`."""
    return Operand(name, "row", scalar=scalar)


def at_column(name: str, *, scalar: bool = False) -> Operand:
    """Return an operand with features for each column of the matrix."""
    return Operand(name, "column", scalar=scalar)


def at_entry(name: str, *, scalar: bool = False) -> Operand:
    """Return an operand with features for each entry, in the order of `coords`."""
    return Operand(name, "entry", scalar=scalar)


VALUE = at_entry("values")  # the matrix's own values
LEFT, RIGHT, TOTAL, COUNT = (Operand(name, "kernel") for name in ("left", "right", "total", "count"))


def as_term(value: Any) -> Term:
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, Term | Real):
        raise InputTypeError(f"a formula can hold its operands and real numbers, got {type(value).__name__}")
    return value if isinstance(value, Term) else Constant(value)  # type: ignore[arg-type]


def term_from_json(data: Any) -> Any:
    if isinstance(data, dict):
        return Operand(**data)
    if isinstance(data, list):
        function, *args = data
        return Term(function, *map(term_from_json, args))
    return Constant(data)


def trace(name: str, function: Any, *args: Term) -> Term:
    """Call a user's function on terms, and return the term that it computes. Errors call it `name`."""
    try:
        return as_term(function(*args))
    except (TypeError, AttributeError) as error:
        raise InputTypeError(
            f"{name} cannot be traced as a function of {len(args)} values: {error}"
        ) from None


def _apply(name: str, args: Any, options: Any) -> Term:
    """Return the term for a NumPy or torch function. Small whole powers become products."""
    name = _TORCH_NAMES.get(name, name)
    if name in _REWRITES:
        return _REWRITES[name](*args, **(options or {}))
    if name not in FUNCTIONS:
        raise InputTypeError(f"a kernel has no {name}: it has {', '.join([*FUNCTIONS, *_REWRITES])}")
    count = _ARITY.get(name, 2)
    if len(args) != count or options:
        raise InputTypeError(f"{name} in a kernel takes just its {count} values, by position")
    terms = list(map(as_term, args))
    if name == "power" and isinstance(terms[1], Constant) and terms[1].value in range(1, 9):
        factors = [terms[0]] * int(terms[1].value)
        if isinstance(terms[1].value, float):  # as in NumPy, the result is then a float
            factors.append(Constant(1.0))
        return functools.reduce(lambda a, b: Term("multiply", a, b), factors)
    return Term(name, *terms)


def _clipped(term: Any, low: Any, high: Any) -> Any:
    raised = term if low is None else np.maximum(term, low)
    return raised if high is None else np.minimum(raised, high)


def _as_numbers(comparison: np.ufunc) -> Callable[..., Any]:
    return lambda a, b: comparison(a, b).astype(np.float64)


_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in FUNCTIONS},
    **{name: _as_numbers(getattr(np, name)) for name in ("less", "less_equal", "equal")},
    "sum": lambda a: a.sum(-1, keepdims=True),
    "length": lambda a: a.shape[-1],
}
