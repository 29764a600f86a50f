"""The features that one lane works on, and an operator's terms on them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import add
from typing import Any

import numpy as np

from autosparse.backends.codegen.arithmetic import Arithmetic
from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.entry import Entry
from autosparse.backends.codegen.ir import Expr, Register, both, i64, is_static, let, loop, tree, when
from autosparse.backends.cuda.codegen.builder import CudaBuilder, WorkItem
from autosparse.backends.cuda.codegen.threads import (
    butterfly_distances,
    ceil_divide,
    divide_with_remainder,
    shuffle_xor,
)
from autosparse.ops.iteration import INNER, RESULT, SUMMED
from autosparse.ops.terms import Operand, Term

_UNROLLED = 8  # loads of each lane along the summed axis, up to which they need no loop


@dataclass(frozen=True, eq=False)
class Vector:
    """One load along an axis. One past the end repeats the last, and is not real."""

    axis: int
    number: Expr
    width: int
    is_real: Expr = True


_SCALAR = Vector(SUMMED, 0, 1)


class ScalarArithmetic(Arithmetic):
    def constant(self, value: float) -> Expr:
        """Emit a constant. TVM prints a float64 with 15 decimals, so a fraction is given by its bits."""
        if self.dtype != "float64" or float(value).is_integer():
            return super().constant(value)
        bits = int(np.float64(value).view(np.int64))
        return T.reinterpret("float64", Register("int64", 1, i64(bits)).value)


class FeatureTile:
    """One head of a work item, and a tile of its inner features. The row's own operands are loaded once."""

    def __init__(self, builder: CudaBuilder, item: WorkItem) -> None:
        self._builder, self._spec, extents = builder, builder.spec, builder.extents
        spec = builder.spec
        self.arithmetic = ScalarArithmetic(spec.accumulator, 1)
        head, tile = divide_with_remainder(item.feature_tile, spec.tiles(extents))
        self._heads: list[Expr] = []
        for extent in reversed(extents[1:SUMMED]):
            head, index = divide_with_remainder(head, extent)
            self._heads.insert(0, index)
        self._heads.insert(0, head)
        count = spec.tiles(extents) * spec.vectors
        self.vectors = [self._vector(INNER, tile * spec.vectors + n, count) for n in range(spec.vectors)]
        iterations = ceil_divide(extents[SUMMED] // spec.summed_width, spec.feature_lanes)
        unrolled = is_static(iterations) and iterations <= _UNROLLED
        self._iterations, self._summed = iterations, None
        if unrolled:
            self._summed = [self._vector(SUMMED, n, iterations) for n in range(iterations)]
        self._row_loads: dict[Any, tuple[Expr, list[Expr]]] = {}
        self._loaded = self._row_loads
        self._load_rows(item)
        self.drop_loads()

    def drop_loads(self) -> None:
        """Forget all loads but the row's own, since a scope has begun or ended."""
        self._loaded = dict(self._row_loads)

    def evaluate(
        self, term: Term, entry: Entry, vector: Vector, known: Mapping[str, Sequence[Expr]] = {}
    ) -> list[Expr]:
        """Evaluate a term at each element of a vector. Its operands are loaded, unless they are `known`."""
        values = {
            name: known[name] if name in known else self._operand(operand, entry, vector)
            for name, operand in term.operands.items()
        }

        def at_element(n: int) -> Expr:
            known_here = {name: each[n % len(each)] for name, each in values.items()}  # one number serves all
            return let(self.arithmetic.evaluate(term, lambda operand: known_here[operand.name]))

        return list(map(at_element, range(vector.width)))

    def evaluate_all(self, term: Term, entry: Entry) -> list[Expr]:
        """Evaluate a term at each element of each of this lane's vectors."""
        return [element for vector in self.vectors for element in self.evaluate(term, entry, vector)]

    def scores(self, term: Term, entries: Sequence[Entry]) -> list[Expr]:
        """Evaluate a term that gives one number for each entry. All feature lanes get it."""
        summed = next((part.args[0] for part in term.parts() if part.function == "sum"), None)
        sums = [None] * len(entries) if summed is None else self._feature_sums(summed, entries)

        def score(entry: Entry, total: Expr) -> Expr:
            def leaf(part: Term) -> Expr:
                if isinstance(part, Operand):
                    return self._operand(part, entry, _SCALAR)[0]
                length = i64(self._builder.extents[SUMMED])
                return total if part.function == "sum" else T.cast(length, self._spec.accumulator)

            return let(self.arithmetic.evaluate(term, leaf))

        return list(map(score, entries, sums))

    def store(self, values: Sequence[Expr], line: Expr, vector: Vector, is_real: Expr = True) -> None:
        with when(both(is_real, vector.is_real)):
            self._builder.dense[RESULT].store(values, self._place(RESULT, line, vector, vector.width))

    def _feature_sums(self, term: Term, entries: Sequence[Entry]) -> list[Expr]:
        zero = self.arithmetic.constant(0)
        sums = [Register(self._spec.accumulator, 1, zero) for _ in entries]
        for vector in self._summed_vectors():
            for entry, total in zip(entries, sums, strict=True):
                value = tree(add, self.evaluate(term, entry, vector))
                if vector.is_real is not True:
                    value = T.Select(vector.is_real, value, zero)
                total.set(total.value + value)
        for distance in butterfly_distances(1, self._spec.feature_lanes):
            for total in sums:
                total.set(total.value + shuffle_xor(total.value, distance))
        return [total.value for total in sums]

    def _summed_vectors(self) -> Iterator[Vector]:
        if self._summed is not None:
            yield from self._summed
            return
        for iteration in loop(self._iterations):
            yield self._vector(SUMMED, iteration, self._iterations)
        self.drop_loads()

    def _vector(self, axis: int, iteration: Expr, iterations: Expr) -> Vector:
        """Return this lane's load along an axis. Neighbouring lanes take neighbouring vectors."""
        spec = self._spec
        width = spec.inner_width if axis == INNER else spec.summed_width
        count = self._builder.extents[axis] // width
        number = let(i64(iteration) * spec.feature_lanes + i64(self._builder.feature_lane))
        if is_static(count) and is_static(iterations * spec.feature_lanes, count):
            return Vector(axis, number, width)
        return Vector(axis, let(T.min(number, i64(count - 1))), width, number < count)

    def _load_rows(self, item: WorkItem) -> None:
        formula = self._spec.formula
        for name, operand in formula.operands.items():
            vectors = (self._summed or []) if name in formula.summed else self.vectors
            if operand.index == "row" and name in formula.summed | formula.spread:
                for row in item.rows:
                    for vector in vectors:
                        self._operand(operand, Entry(row), vector)

    def _operand(self, operand: Operand, entry: Entry, vector: Vector) -> list[Expr]:
        """Load an operand along a vector. It is one number if it is the same all along."""
        name, line = operand.name, entry.line_of(operand.index)
        if name not in self._builder.dense:
            return [entry.value]
        runs_along = not is_static(self._builder.strides[name][vector.axis], 0)
        if (key := (name, id(line), vector if runs_along else None)) not in self._loaded:
            width = vector.width if runs_along else 1
            values = self._builder.dense[name].load(self._place(name, line, vector, width), width)
            self._loaded[key] = line, values  # the line stays alive, so its id is not used again
        return self._loaded[key][1]

    def _place(self, name: str, line: Expr, vector: Vector, width: int) -> Expr:
        """Return where a vector lies in an array, counted in vectors of this width."""
        strides = self._builder.strides[name]
        steps = zip([line, *self._heads], strides[:SUMMED], strict=True)
        start = sum(i64(index) * (stride // width) for index, stride in steps)
        return start + i64(vector.number) * strides[vector.axis]
