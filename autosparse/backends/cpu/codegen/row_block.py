"""A row block as a generator walks it: its rows, and its run of steps in each stream."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from autosparse.backends.codegen.ir import Array, Expr
from autosparse.backends.cpu.codegen.views import rolled_loop
from autosparse.formats.walk import Step


@dataclass(frozen=True)
class Run:
    """A row block's steps in one stream."""

    step: Step
    first: Expr
    count: Expr
    indices: Array
    first_slot: Expr  # of the stream

    def phases(self, size: int) -> Iterator[tuple[int, Iterator[Expr]]]:
        """Yield a loop over batches of `size` steps and then one over the rest, as (size, step numbers)."""
        yield size, (self.first + batch * size for batch in rolled_loop(self.count // size))
        if size > 1:
            yield 1, (self.first + self.count // size * size + n for n in rolled_loop(self.count % size))

    def steps(self) -> Iterator[Expr]:
        return (self.first + n for n in rolled_loop(self.count))

    def indices_at(self, step: Expr) -> Array:
        return self.indices + step * self.step.indices

    def slot_at(self, step: Expr) -> Expr:
        return self.first_slot + step * self.step.values


@dataclass(frozen=True)
class RowBlock:
    runs: list[Run]
    rows: list[Expr]  # padding rows repeat an earlier one, so store them from last to first
    resumes: Expr | None  # whether the result already holds part of these rows; None if it never does
    number: Expr = 0  # within its section
