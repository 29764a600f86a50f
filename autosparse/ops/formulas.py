"""The kinds of computation that an operator can be.

Code elsewhere asks a formula what it needs, through the properties of `Formula`, and never tests its class.
What is written once for each kind, such as a back end's loop nest, is looked up by `Formula.kind`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from autosparse import dtypes
from autosparse.concurrency.lazy import cached_property
from autosparse.errors import InputError, InputTypeError
from autosparse.matrix.pattern import MatrixSize
from autosparse.ops.terms import (
    COUNT,
    LEFT,
    RIGHT,
    TOTAL,
    VALUE,
    Constant,
    Operand,
    Term,
    as_term,
    term_from_json,
    trace,
)

Shape = tuple[int, ...]

_ON_INTEGERS = {"operand", "constant", "add", "subtract", "multiply", "negative", "sum"}


class Formula:
    """The math of an operator.

    An operand's first axis is a row, column or entry, and the rest are features.
    """

    kind: ClassVar[str]
    space: ClassVar[str]  # the shipped search space for operators that bring none

    # What the result is
    per_entry = False  # its first axis runs over the entries
    sparse = False  # it is the values of a sparse tensor
    reduces_rows = False  # its first axis runs over the rows, each accumulated over its entries
    fills_cells = False  # it is dense, with the matrix's shape
    moves_entries = False  # it is another sparse tensor, and nothing is computed
    is_routine = False  # it has loops of its own, and not one over independent rows
    solves_rows_in_turn = False  # a row reads the results of other rows
    has_second_matrix = False  # its parameter B is a sparse matrix, whose pattern is a part of the workload

    # What a schedule may rely on
    combines = False  # parts of a row can be reduced separately, and their totals combined
    adds = True  # nothing but addition combines entries
    finishes = False  # a row's total is changed before it is stored
    is_product = False  # it sums the values times one operand, so a zero value adds nothing
    is_semiring = False  # it is a product, or takes the extreme of messages from the values and one operand
    zero: float | None = None  # the value, if there is one, whose message leaves any total as it is
    normalizes_rows = False  # it needs all of a row's entries together
    features_first = False  # the features are the leading axes of its dense operand and of its result

    summed: frozenset[str] = frozenset()  # the operands whose last axis is summed away
    spread: frozenset[str] = frozenset()  # those whose last axis is the result's

    @cached_property
    def terms(self) -> dict[str, Term]:
        """The formula's terms, by the names of their attributes."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Term)}

    @cached_property
    def operands(self) -> dict[str, Operand]:
        """The arrays that it reads, the matrix's values included."""
        found = (operand for term in self.terms.values() for operand in term.operands.values())
        return {operand.name: operand for operand in found if operand.index != "kernel"}

    @property
    def reads_count(self) -> bool:
        return any(COUNT.name in term.operands for term in self.terms.values())

    @property
    def has_batch_axes(self) -> bool:
        """Whether its dense operand takes any leading axes. The values then have no features."""
        return self.features_first or self.fills_cells

    @cached_property
    def keeps_integers(self) -> bool:
        """Whether integer operands give an integer result."""
        parts = [part for term in self.terms.values() for part in term.parts()]
        whole = all(isinstance(part.value, int) for part in parts if isinstance(part, Constant))
        return whole and all(part.function in _ON_INTEGERS for part in parts)

    @property
    def takes_complex(self) -> bool:
        return self.is_product and not self.finishes and not self.features_first

    def result_dtype(self, values: np.dtype | None, operands: Iterable[np.dtype]) -> np.dtype:
        """Promote as NumPy and SciPy do. A matrix without values takes its operands' dtype."""
        given = list(operands)
        if values is not None and VALUE.name in self.operands:
            given.append(values)
        dtype = dtypes.promote(given or [np.dtype(np.float32)])
        return np.dtype(np.float64) if dtypes.is_integer(dtype) and not self.keeps_integers else dtype

    def matrix_axes(self, operand: Operand) -> slice:
        """Return the axes of an operand that run along the matrix."""
        return slice(1)

    def features(self, operand: Operand, shape: Shape, size: MatrixSize) -> Shape:
        """Check an operand's shape, and return its feature axes."""
        length = _length(operand, size)
        if shape[:1] != (length,) or (operand.scalar and len(shape) > 1):
            wanted = f"({length},) with a number" if operand.scalar else f"({length}, ...) with features"
            raise InputError(
                f"{operand.label} must have shape {wanted} for each {operand.index}, got {shape}"
            )
        return shape[1:]

    def operand_shape(self, operand: Operand, features: Shape, size: MatrixSize) -> Shape:
        """Return the shape of an operand that has these feature axes."""
        return (_length(operand, size), *features)

    def result_shape(self, features: Shape, shapes: Mapping[str, Shape], size: MatrixSize) -> Shape:
        """Return the result's shape, given its feature axes and the operands' whole shapes."""
        return (size.nnz if self.per_entry else size.rows, *features)

    def aligned(self, name: str, features: Shape) -> Shape:
        """Return an operand's features as (*outer axes, summed axis, inner axis)."""
        if name in self.summed:
            return (*(features or (1,)), 1)
        if name in self.spread:
            return (*features[:-1], 1, *(features[-1:] or (1,)))
        if name not in self.operands:  # it is passed, but never read
            return (1, 1)
        return (*features, 1, 1)

    def extents(self, features: Mapping[str, Shape]) -> Shape:
        """Broadcast the operands' aligned features together. The sizes may be symbolic."""
        shapes = [(1, 1), *(self.aligned(name, shape) for name, shape in features.items())]
        extents = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis in range(-len(shape), 0):
                if extents[axis] == 1:
                    extents[axis] = shape[axis]
                elif shape[axis] not in (1, extents[axis]):
                    got = " and ".join(f"{name} with {shape}" for name, shape in features.items() if shape)
                    raise InputError(f"the feature axes must broadcast together, got {got}")
        return tuple(extents)

    def result_features(self, features: Mapping[str, Shape]) -> Shape:
        *outer, _, inner = self.extents(features)
        has_inner_axis = any(shape and name in self.spread for name, shape in features.items())
        return (*outer, inner) if has_inner_axis else tuple(outer)

    def to_json(self) -> dict[str, Any]:
        """Return the formula as plain data, which `formula_from_json` reads."""
        terms = {name: term.to_json() for name, term in self.terms.items()}
        return {"kind": self.kind, "features_first": self.features_first, "sparse": self.sparse, **terms}

    @classmethod
    def from_terms(cls, terms: Mapping[str, Any], sparse: bool) -> Formula:
        """Return the formula of this kind that has these `terms`."""
        raise NotImplementedError

    def substitute(self, *pairs: tuple[Term, Term]) -> Formula:
        terms = {name: term.substitute(*pairs) for name, term in self.terms.items()}
        return self.from_terms(terms, self.sparse)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.terms})"


class Reduction(Formula):
    """Row `i` of the result is `finish(total, count)`, where `total` combines a message from each entry.

    `combine` is regrouped and reordered freely. Its `identity` is found if it is 0, 1 or infinite.
    """

    kind, space = "reduction", "gspmm"
    reduces_rows = combines = True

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
        if any(operand.index not in ("row", "shared", "kernel") for operand in self.finish.operands.values()):
            raise InputError(f"finish can read operands only at the row, got {self.finish}")
        self.spread = frozenset(self.operands)
        factors = self.message.args if self.adds and self.message.function == "multiply" else ()
        others = [factor for factor in factors if repr(factor) != repr(VALUE)]
        self.is_product = len(others) == 1 and isinstance(others[0], Operand) and others[0].index == "column"
        indices = [operand.index for name, operand in self.operands.items() if name != VALUE.name]
        selects = repr(self.combine) in (repr(Term(name, LEFT, RIGHT)) for name in ("minimum", "maximum"))
        self.is_semiring = self.is_product or (selects and indices == ["column"])
        if self.is_semiring:
            self.zero = _zero(self.message, self.start.value)

    @classmethod
    def from_terms(cls, terms: Mapping[str, Any], sparse: bool) -> Formula:
        combine, finish = terms["combine"].as_function(LEFT, RIGHT), terms["finish"].as_function(TOTAL, COUNT)
        return cls(terms["message"], combine, terms["start"].value, finish)


class TransposedReduction(Reduction):
    """A reduction whose features come first, in its one column operand and in the result."""

    features_first = True

    def matrix_axes(self, operand: Operand) -> slice:
        return slice(-1, None) if operand.index == "column" else slice(1)

    def features(self, operand: Operand, shape: Shape, size: MatrixSize) -> Shape:
        if operand.index != "column":
            return super().features(operand, shape, size)
        if shape[-1:] != (size.cols,):
            raise InputError(f"{operand.label} must have shape (..., {size.cols}), got {shape}")
        return (math.prod(shape[:-1]),)

    def operand_shape(self, operand: Operand, features: Shape, size: MatrixSize) -> Shape:
        return (*features, _length(operand, size))

    def result_shape(self, features: Shape, shapes: Mapping[str, Shape], size: MatrixSize) -> Shape:
        [name] = (name for name, operand in self.operands.items() if operand.index == "column")
        return (*shapes[name][:-1], size.rows)


class PerEntry(Formula):
    """A result for each entry: an array, or if `sparse` the values of a tensor. It may hold one sum."""

    kind, space = "per_entry", "gsddmm"
    per_entry = True

    def __init__(self, result: Any, *, sparse: bool = False) -> None:
        self.result, self.sparse = as_term(result), sparse
        self.summed = _summed(self.result)
        self.spread = frozenset() if self.summed else frozenset(self.operands)

    @classmethod
    def from_terms(cls, terms: Mapping[str, Any], sparse: bool) -> Formula:
        return cls(terms["result"], sparse=sparse)


class Softmax(Formula):
    """The softmax of a score over each row's entries, or else the sum of messages weighted by it.

    The score may hold one sum. The axes that are left of it are heads, each with its own softmax.
    """

    kind, space = "softmax", "attention"
    normalizes_rows = True
    keeps_integers = False

    def __init__(self, score: Any, message: Any = None) -> None:
        self.score = as_term(score)
        self.message = None if message is None else _unsummed("a softmax's message", as_term(message))
        self.per_entry = self.sparse = message is None
        self.reduces_rows = message is not None
        self.summed = _summed(self.score)
        self.spread = frozenset(() if self.message is None else self.message.operands)
        if both := self.spread & self.score.operands.keys():
            raise InputError(f"{min(both)} cannot be in both the score and the message: pass it twice")

    @classmethod
    def from_terms(cls, terms: Mapping[str, Any], sparse: bool) -> Formula:
        return cls(terms["score"], terms.get("message"))


class Scatter(Formula):
    """A dense operand, broadcast against the matrix, with each entry's value added to its cell."""

    kind, space = "scatter", "add"
    fills_cells = True

    def __init__(self, dense: Operand) -> None:
        self.result = dense + VALUE

    @classmethod
    def from_terms(cls, terms: Mapping[str, Any], sparse: bool) -> Formula:
        [dense] = (operand for operand in terms["result"].operands.values() if operand.index == "cell")
        return cls(dense)

    def matrix_axes(self, operand: Operand) -> slice:
        return slice(-2, None)

    def features(self, operand: Operand, shape: Shape, size: MatrixSize) -> Shape:
        if any(n not in (1, side) for n, side in zip(shape[::-1], (size.cols, size.rows), strict=False)):
            raise InputError(
                f"{operand.label} must broadcast to shape (..., {size.rows}, {size.cols}), got {shape}"
            )
        return ()

    def operand_shape(self, operand: Operand, features: Shape, size: MatrixSize) -> Shape:
        return (size.rows, size.cols) if operand.index == "cell" else (size.nnz,)

    def result_shape(self, features: Shape, shapes: Mapping[str, Shape], size: MatrixSize) -> Shape:
        [name] = self.operands.keys() - {VALUE.name}
        return (*shapes[name][:-2], size.rows, size.cols)


_CLASSES = {
    (cls.kind, cls.features_first): cls
    for cls in (Reduction, TransposedReduction, PerEntry, Softmax, Scatter)
}


def formula_from_json(data: Mapping[str, Any]) -> Formula:
    fields = dict(data)
    cls, sparse = _CLASSES[fields.pop("kind"), fields.pop("features_first")], fields.pop("sparse")
    return cls.from_terms({name: term_from_json(term) for name, term in fields.items()}, sparse)


def _zero(message: Term, identity: float) -> float | None:
    """Return the value for which a message is the reduction's identity or NaN, whatever the operand holds."""
    if len(message.operands) != 2 or not all(isinstance(arg, Operand) for arg in message.args):
        return None
    absorbing: dict[str, list[float]] = {
        "multiply": [0],
        "add": [-math.inf, math.inf],
        "minimum": [-math.inf],
        "maximum": [math.inf],
    }
    return identity if identity in absorbing.get(message.function, ()) else None


def _length(operand: Operand, size: MatrixSize) -> int:
    return {"row": size.rows, "column": size.cols, "entry": size.nnz, "shared": 1}[operand.index]


def _unsummed(what: str, term: Term) -> Term:
    """Return the term, or raise `InputError` if it holds a sum."""
    if any(part.function in ("sum", "length") for part in term.parts()):
        raise InputError(f"{what} works on each feature alone, so it cannot hold a sum; got {term}")
    return term


def _summed(term: Term) -> frozenset[str]:
    """Return the names of the operands inside the term's sum, after checking that it has at most one."""
    sums = {repr(part): part for part in term.parts() if part.function == "sum"}
    inside = frozenset(name for part in sums.values() for name in part.operands)

    def outside(part: Term) -> set[str]:
        if isinstance(part, Operand):
            return {part.name}
        return set() if part.function in ("sum", "length") else set().union(*map(outside, part.args))

    if len(sums) > 1 or inside & outside(term):
        raise InputError(f"a formula can hold one sum, whose operands appear nowhere else; got {term}")
    if any(part.function == "length" and not part.operands.keys() <= inside for part in term.parts()):
        raise InputError(f"only an operand that is summed has a length; got {term}")
    return inside


def _identity(combine: Term, given: float | None) -> float:
    """Find or check the identity of `combine`, by trying it on sample numbers.

    The samples also expose most functions whose result depends on the order of the entries.
    """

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
        tried = slice(None if given is None else 2)  # a given identity may hold only for positive numbers
        if np.allclose(both(identity, a[tried]), a[tried]):
            return identity
    raise InputError(f"reduce needs identity=, a number that it leaves any other unchanged by; got {given}")
