"""The kinds of computation that an operator can be. Each target has a generator for each kind."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from autosparse.errors import InputError, InputTypeError
from autosparse.matrix.pattern import Pattern
from autosparse.ops.terms import COUNT, LEFT, RIGHT, TOTAL, VALUE, Constant, Operand, Term, as_term, trace

Shape = tuple[int, ...]

_ON_INTEGERS = {"operand", "constant", "add", "subtract", "multiply", "negative", "sum"}


class Formula:
    """An operator's math. An operand's first axis is a row, column or entry, and the rest are features."""

    space: ClassVar[str]  # the shipped search space for operators that bring none
    per_entry = False  # whether the result has a line for each entry, and not for each row
    sparse = False  # whether those are the values of a sparse result
    summed: frozenset[str] = frozenset()  # the operands whose last axis is summed away
    spread: frozenset[str] = frozenset()  # those whose last axis is the result's

    @cached_property
    def terms(self) -> dict[str, Term]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Term)}

    @cached_property
    def operands(self) -> dict[str, Operand]:
        found = (operand for term in self.terms.values() for operand in term.operands.values())
        return {operand.name: operand for operand in found if operand.index != "kernel"}

    @cached_property
    def keeps_integers(self) -> bool:
        parts = [part for term in self.terms.values() for part in term.parts()]
        whole = all(isinstance(part.value, int) for part in parts if isinstance(part, Constant))
        return whole and all(part.function in _ON_INTEGERS for part in parts)

    def features(self, operand: Operand, shape: Shape, pattern: Pattern) -> Shape:
        """The feature axes of an operand that has this shape, which is checked."""
        length = _length(operand, pattern)
        if shape[:1] != (length,) or (operand.scalar and len(shape) > 1):
            wanted = f"({length},) with a number" if operand.scalar else f"({length}, ...) with features"
            raise InputError(f"{operand.name} must have shape {wanted} for each {operand.index}, got {shape}")
        return shape[1:]

    def operand_shape(self, operand: Operand, features: Shape, pattern: Pattern) -> Shape:
        return (_length(operand, pattern), *features)

    def result_shape(self, features: Shape, shapes: Mapping[str, Shape], pattern: Pattern) -> Shape:
        """From the result's features and the operands' whole shapes."""
        return (pattern.nnz if self.per_entry else pattern.shape[0], *features)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.terms})"


class Reduction(Formula):
    """Row `i` of the result is `finish(total, count)`, where `total` combines a message from each entry.

    `combine` is regrouped and reordered freely. Its `identity` is found if it is 0, 1 or infinite.
    """

    space = "gspmm"

    def __init__(
        self,
        message: Any,
        combine: Callable[[Any, Any], Any] = np.add,
        identity: float | None = None,
        finish: Callable[[Any, Any], Any] = lambda total, count: total,
    ) -> None:
        self.message = _unsummed("a reduction's message", as_term(message))
        self.combine = _unsummed("reduce", trace("reduce", combine, LEFT, RIGHT))
        self.finish = _unsummed("finish", trace("finish", finish, TOTAL, COUNT))
        self.adds = repr(self.combine) == repr(LEFT + RIGHT)
        self.start = Constant(0 if self.adds else _identity(self.combine, identity))
        self.finishes = self.finish is not TOTAL
        if any(operand.index not in ("row", "kernel") for operand in self.finish.operands.values()):
            raise InputError(f"finish can read operands only at the row, got {self.finish}")
        self.spread = frozenset(self.operands)

    @cached_property
    def is_product(self) -> bool:
        """Whether it sums the values times one operand, so that a zero value adds nothing."""
        factors = self.message.args if self.adds and self.message.function == "multiply" else ()
        others = [factor for factor in factors if repr(factor) != repr(VALUE)]
        return len(others) == 1 and isinstance(others[0], Operand) and others[0].index == "column"


class TransposedReduction(Reduction):
    """A reduction whose features come first, in its one column operand and in the result."""

    def features(self, operand: Operand, shape: Shape, pattern: Pattern) -> Shape:
        if operand.index != "column":
            return super().features(operand, shape, pattern)
        if shape[-1:] != pattern.shape[1:]:
            raise InputError(f"{operand.name} must have shape (..., {pattern.shape[1]}), got {shape}")
        return (math.prod(shape[:-1]),)

    def operand_shape(self, operand: Operand, features: Shape, pattern: Pattern) -> Shape:
        return (*features, _length(operand, pattern))

    def result_shape(self, features: Shape, shapes: Mapping[str, Shape], pattern: Pattern) -> Shape:
        [name] = (name for name, operand in self.operands.items() if operand.index == "column")
        return (*shapes[name][:-1], pattern.shape[0])


class PerEntry(Formula):
    """A result for each entry: an array, or if `sparse` the values of a tensor. It may hold one sum."""

    space = "gsddmm"
    per_entry = True

    def __init__(self, result: Any, *, sparse: bool = False) -> None:
        self.result, self.sparse = as_term(result), sparse
        self.summed = _summed(self.result)
        self.spread = frozenset() if self.summed else frozenset(self.operands)


class Softmax(Formula):
    """The softmax of a score over each row's entries, or else the sum of messages weighted by it.

    The score may hold one sum. The axes that are left of it are heads, each with its own softmax.
    """

    space = "attention"
    keeps_integers = False

    def __init__(self, score: Any, message: Any = None) -> None:
        self.score = as_term(score)
        self.message = None if message is None else _unsummed("a softmax's message", as_term(message))
        self.per_entry = self.sparse = message is None
        self.summed = _summed(self.score)
        self.spread = frozenset(() if self.message is None else self.message.operands)
        if both := self.spread & self.score.operands.keys():
            raise InputError(f"{min(both)} cannot be in both the score and the message: pass it twice")


class Scatter(Formula):
    """A dense operand, broadcast against the matrix, with each entry's value added to its cell."""

    space = "add"

    def __init__(self, dense: Operand) -> None:
        self.result = dense + VALUE

    def features(self, operand: Operand, shape: Shape, pattern: Pattern) -> Shape:
        if any(n not in (1, side) for n, side in zip(shape[::-1], pattern.shape[::-1], strict=False)):
            raise InputError(f"{operand.name} must broadcast to shape (..., *{pattern.shape}), got {shape}")
        return ()

    def operand_shape(self, operand: Operand, features: Shape, pattern: Pattern) -> Shape:
        return pattern.shape if operand.index == "cell" else (pattern.nnz,)

    def result_shape(self, features: Shape, shapes: Mapping[str, Shape], pattern: Pattern) -> Shape:
        return (*next(iter(shapes.values()))[:-2], *pattern.shape)


def _length(operand: Operand, pattern: Pattern) -> int:
    return pattern.nnz if operand.index == "entry" else pattern.shape[operand.index == "column"]


def _unsummed(what: str, term: Term) -> Term:
    if any(part.function in ("sum", "length") for part in term.parts()):
        raise InputError(f"{what} works on each feature alone, so it cannot hold a sum; got {term}")
    return term


def _summed(term: Term) -> frozenset[str]:
    """The operands under the term's sum."""
    sums = {repr(part): part for part in term.parts() if part.function == "sum"}
    inside = frozenset(name for part in sums.values() for name in part.operands)

    def outside(part: Term) -> set[str]:
        if isinstance(part, Operand):
            return {part.name}
        return set() if part.function in ("sum", "length") else set().union(*map(outside, part.args))

    if len(sums) > 1 or inside & outside(term):
        raise InputError(f"a formula can hold one sum, whose operands stand nowhere else; got {term}")
    if any(part.function == "length" and not part.operands.keys() <= inside for part in term.parts()):
        raise InputError(f"only an operand that is summed has a length; got {term}")
    return inside


def _identity(combine: Term, given: float | None) -> float:
    """Tried on some numbers, which also shows most functions that depend on the entries' order."""

    def both(left: Any, right: Any) -> np.ndarray:
        return combine.in_numpy({LEFT.name: left, RIGHT.name: right})

    a, b, c = np.array([[0.3, 0.9, -0.7, 2.5], [0.6, 0.2, 1.1, -3.0], [0.8, 0.4, -1.9, 0.5]])
    x, y, z = (np.outer([1, 10, 1e3, 1e6], numbers) for numbers in (a, b, c))
    for one, other in ((both(both(x, y), z), both(both(z, y), x)), (both(x, y), both(y, x))):
        finite = np.isfinite(one) & np.isfinite(other)
        if not np.allclose(one[finite], other[finite]):
            raise InputError(f"reduce must give the same result in any order, which {combine} does not")
    if not isinstance(given, Real | None):
        raise InputTypeError(f"identity must be a number, got {given!r}")
    for identity in (0.0, 1.0, -math.inf, math.inf) if given is None else (given,):
        tried = slice(None if given is None else 2)  # one that is given may hold for positive numbers alone
        if np.allclose(both(identity, a[tried]), a[tried]):
            return identity
    raise InputError(f"reduce needs identity=, a number that it leaves any other unchanged by; got {given}")
