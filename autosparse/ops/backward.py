"""An operator's backward pass, derived from its formula as further formulas.

The gradient of a row operand is a reduction, that of a column operand a reduction on the transpose, and
that of an entry operand a per-entry formula. So gradients run on generated kernels, and store no message.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from autosparse.concurrency.lazy import cached_property
from autosparse.errors import InputError
from autosparse.ops.derivatives import adjoints
from autosparse.ops.formulas import Formula, PerEntry, Reduction, Softmax
from autosparse.ops.registry import Operator
from autosparse.ops.terms import (
    COUNT,
    LEFT,
    RIGHT,
    TOTAL,
    VALUE,
    Constant,
    Index,
    Operand,
    Term,
    as_term,
    at_row,
)

# The arrays that a backward pass is given beside the operands. No user's operand can have such a name.
GRADIENT, RESULT = "the gradient", "the result"
ONES, LENGTH = at_row("the ones"), at_row("the length")  # the second holds the size of the summed axis

_WHERE: Any = np.where  # it takes terms too, although its type does not say so
_SAMPLES = np.array([[0.3, 0.9, 0.7, 2.5], [0.6, 0.2, 1.1, 3.0], [0.8, 0.4, 1.9, 0.5]])


@dataclass(frozen=True, eq=False)
class KernelStep:
    """A step that runs a formula over the entries of the matrix, or of its transpose."""

    formula: Formula
    transposed: bool = False

    @cached_property
    def factors(self) -> tuple[str, str] | None:
        """The names of the entry operand and the column operand, if it only sums their products."""
        if not self.formula.combines or not self.formula.adds:
            return None
        message = self.formula.terms["message"]
        by_index = {arg.index: arg.name for arg in message.args if isinstance(arg, Operand)}
        if message.function != "multiply" or by_index.keys() != {"entry", "column"}:
            return None
        return by_index["entry"], by_index["column"]

    @cached_property
    def summed(self) -> KernelStep:
        """The same per-entry step, with its last axis summed away."""
        return KernelStep(PerEntry(self.formula.terms["result"].sum()))

    @cached_property
    def on_transpose(self) -> KernelStep:
        """The same per-entry step, run over the transpose's entries."""
        return KernelStep(PerEntry(_transposed(self.formula.terms["result"])), transposed=True)


Step = KernelStep | Term  # a bare term is elementwise, on arrays that are all indexed by row or all by entry


class Backward:
    """The steps that lead to an operator's gradients. A caller runs only those that it needs.

    `steps` says how to compute each named array. An operand's gradient is the sum of the arrays that
    `gradients` lists for it, summed over the axes along which the operand was broadcast.
    """

    def __init__(self, formula: Formula) -> None:
        self.steps: dict[str, Step] = {}
        self.gradients: dict[str, list[str]] = defaultdict(list)
        index: Index = "entry" if formula.per_entry else "row"
        self._gradient, self._result = Operand(GRADIENT, index), Operand(RESULT, index)
        derive: dict[str, Callable[[Any], None]] = {
            "reduction": self._of_reduction,
            "per_entry": self._of_per_entry,
            "softmax": self._of_softmax,
        }
        derive[formula.kind](formula)

    @cached_property
    def reads_result(self) -> bool:
        """Whether the forward pass must keep its result. Otherwise the caller may overwrite that."""

        def reads(name: str) -> bool:
            if name not in self.steps:
                return name == RESULT
            step = self.steps[name]
            return any(map(reads, (step.formula if isinstance(step, KernelStep) else step).operands))

        return any(reads(name) for names in self.gradients.values() for name in names)

    def _of_reduction(self, formula: Reduction) -> None:
        total, total_gradient = self._through_finish(formula)
        if total_gradient is None:
            return
        message = formula.message
        if formula.adds:
            self._add_gradients(adjoints(message, total_gradient))
        elif _selects(formula.combine):  # the entries that tie share the gradient
            wins: Any = message == total
            share = self._dense(total_gradient / np.maximum(self._over_rows(wins), 1), "row")
            self._add_gradients([(leaf, _WHERE(wins, term, 0)) for leaf, term in adjoints(message, share)])
        else:
            self._add_gradients(adjoints(message, total_gradient * self._sensitivity(formula, total)))

    def _through_finish(self, formula: Reduction) -> tuple[Term, Term | None]:
        """Add the gradients of what `finish` reads. Return each row's total, and the gradient of that."""
        if _only_fills_empty_rows(formula.finish):
            return self._result, self._gradient  # no entry reads an empty row's
        total, total_gradient = self._over_rows(formula.message, formula), None
        known = (formula.finish, self._result), (TOTAL, total), (COUNT, self._over_rows(ONES))
        for leaf, term in adjoints(formula.finish, self._gradient):
            array = self._dense(term.substitute(*known), "row")
            if leaf.name == TOTAL.name:
                total_gradient = array
            elif leaf.name != COUNT.name:
                self.gradients[leaf.name].append(array.name)
        return total, total_gradient

    def _sensitivity(self, formula: Reduction, total: Term) -> Any:
        """Return the derivative of a row's total by one message, for a smooth `combine`.

        Such a function is f^-1(f(a) + f(b)) for some f, so the derivative is f'(message) / f'(total): the
        ratio of the two partial derivatives of combine(message, total). That fails for a message that absorbs
        all others, as zero does in a product, and such a message is combined with the rest of its row.
        """
        message, (by_left, by_right) = formula.message, _partials(formula.combine)
        absorbs = by_right(message, total) == 0
        rest = self._over_rows(_WHERE(absorbs, formula.start, message), formula)
        count = self._over_rows(absorbs)
        # Beside a second such message the derivative is zero, but its own derivative is not.
        other = self._over_rows(_WHERE(absorbs, message, 0)) - message
        rest = _WHERE(count == 2, formula.combine.as_function(LEFT, RIGHT)(rest, other), rest)
        if_absorbing = _WHERE(count <= 2, by_left(message, rest), 0)
        # Beside two more, dividing by zero makes higher derivatives NaN where they could be wrong.
        divisor = _WHERE(_WHERE(absorbs, count <= 2, 0), 1, by_right(message, total))
        return _WHERE(absorbs, if_absorbing, by_left(message, total) / divisor)

    def _of_per_entry(self, formula: PerEntry) -> None:
        self._through_sum(formula.result, self._gradient, (formula.result, self._result))

    def _of_softmax(self, formula: Softmax) -> None:
        if formula.message is None:
            weights, weight_gradient = self._result, self._gradient
            mean = self._over_rows(weights * weight_gradient)
        else:
            weights = self._add_step(KernelStep(Softmax(formula.score)), "entry")
            self._add_gradients(adjoints(formula.message, weights * self._gradient))
            weight_gradient = (self._gradient * formula.message).sum()
            mean = self._dense((self._gradient * self._result).sum(), "row")
        score_gradient = weights * (weight_gradient - mean)
        first, *others = [term for _, term in adjoints(formula.score, 1)] or [ONES]
        if others or first.has_sum:  # otherwise one kernel does both steps
            score_gradient = self._per_entry(score_gradient)
        self._through_sum(formula.score, score_gradient)

    def _through_sum(self, term: Term, gradient: Term, *known: tuple[Term, Term]) -> None:
        """Add the gradients of a per-entry term's operands, both outside its sum and inside."""
        lengths = [(part, LENGTH) for part in term.parts() if part.function == "length"]
        if term.function == "operand":
            known = ()  # an operand that is the result stands for itself
        for leaf, adjoint in adjoints(term, gradient):
            adjoint = adjoint.substitute(*known, *lengths)
            if leaf.function == "sum":
                self._add_gradients(adjoints(leaf.args[0], self._per_entry(adjoint)))
            else:
                self._add_gradients([(leaf, self._per_entry(adjoint) if adjoint.has_sum else adjoint)])

    def _add_gradients(self, terms: list[tuple[Operand, Any]]) -> None:
        """Add the steps that sum each term, which is one entry's share of its operand's gradient."""
        for operand, term in terms:
            if operand.index == "entry":
                array = self._per_entry(term)
            elif operand.index in ("row", "shared"):
                array = self._over_rows(term)
            else:
                array = self._add_step(KernelStep(Reduction(_transposed(term)), transposed=True), "column")
            self.gradients[operand.name].append(array.name)

    def _over_rows(self, term: Any, like: Reduction | None = None) -> Any:
        """Return the array that sums a term over each row, or combines it as another reduction does."""
        if not term.operands.keys() - {VALUE.name}:  # a kernel takes its dtype from an operand
            term = term * ONES
        if like is None:
            return self._add_step(KernelStep(Reduction(term)), "row")
        combine = like.combine.as_function(LEFT, RIGHT)
        return self._add_step(KernelStep(Reduction(term, combine, like.start.value)), "row")

    def _per_entry(self, term: Term) -> Operand:
        if all(operand.index == "entry" for operand in term.operands.values()) and not term.has_sum:
            return self._dense(term, "entry")
        return self._add_step(KernelStep(PerEntry(term)), "entry")

    def _dense(self, term: Term, index: Index) -> Operand:
        return term if isinstance(term, Operand) else self._add_step(term, index)

    def _add_step(self, step: Step, index: Index) -> Operand:
        name = f"step {len(self.steps)}"
        self.steps[name] = step
        return Operand(name, index)


@functools.lru_cache(maxsize=256)
def backward_of(op: Operator) -> Backward:
    return Backward(op.formula)


def _transposed(term: Term) -> Term:
    opposite: dict[Index, Index] = {"row": "column", "column": "row"}
    operands = [operand for operand in term.operands.values() if operand.index in opposite]
    return term.substitute(*((o, Operand(o.name, opposite[o.index])) for o in operands))


def _in_numpy(term: Term, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return term.in_numpy({LEFT.name: left, RIGHT.name: right})


def _only_fills_empty_rows(finish: Term) -> bool:
    if finish.function != "where":
        return repr(finish) == repr(TOTAL)
    *others, fill = finish.args
    return repr(others) == repr([COUNT, TOTAL]) and isinstance(fill, Constant)


def _selects(combine: Term) -> bool:
    """Return whether `combine` gives one of its arguments, as `maximum` does."""
    a, b = np.append(_SAMPLES[:2], _SAMPLES[1:] * [-1, 1, -10, 1e6], axis=1)
    both = _in_numpy(combine, a, b)
    return bool(((both == a) | (both == b)).all())


def _partials(combine: Term) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return the derivatives of `combine` by each argument, after checking `_sensitivity` on samples."""
    found = {leaf.name: term for leaf, term in adjoints(combine, 1)}
    by_left, by_right = (found.get(side.name, as_term(0)) for side in (LEFT, RIGHT))
    message, rest = _SAMPLES[0], _in_numpy(combine, *_SAMPLES[1:])
    total = _in_numpy(combine, message, rest)
    exact = _in_numpy(by_left, message, rest)
    if not np.allclose(exact * _in_numpy(by_right, message, total), _in_numpy(by_left, message, total)):
        raise InputError(f"reduce has a gradient only if it is smooth or selects an argument, got {combine}")
    return by_left.as_function(LEFT, RIGHT), by_right.as_function(LEFT, RIGHT)
