"""A row's running totals, and how they meet: among a group's entry lanes, and among the pieces of a row."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from autosparse.codegen.compiler import T
from autosparse.codegen.cuda.part import Part
from autosparse.codegen.cuda.task import Task, Unit
from autosparse.codegen.cuda.threads import ceiling, distances, of_other_lane, times
from autosparse.codegen.cuda.walk import Entry, batches
from autosparse.codegen.ir import Expr, Register, branch, i64, let, when


class Totals(ABC):
    """One lane's share of a unit's totals."""

    def __init__(self, task: Task, unit: Unit) -> None:
        self.task, self.spec, self.unit, self.part = task, task.spec, unit, Part(task, unit)
        starts = map(self.part.arithmetic.constant, self.starts())
        self.registers = [Register(self.spec.arithmetic, 1, start) for start in starts]

    @abstractmethod
    def starts(self) -> list[float]:
        """What the registers hold before any entry: `Spec.totals` numbers."""

    @abstractmethod
    def add(self, entries: list[Entry]) -> None: ...

    @abstractmethod
    def absorb(self, other: Sequence[Expr]) -> None:
        """Take in what another lane's or piece's registers hold."""

    def add_unit(self) -> None:
        for entries in batches(self.task, self.unit):
            self.add(entries)
            self.part.forget()
        self._meet()

    def add_pieces(self) -> None:
        for line in self.spare_lines():
            self.absorb(self.saved(line))
        self._meet()

    def spare_lines(self) -> Iterator[Expr]:
        """This lane's, of a unit that is a merge."""
        lanes, lane = self.spec.entry_lanes, self.task.entry_lane
        for turn in times(ceiling(self.unit.count - lane, lanes)):
            yield let(i64(self.unit.first + turn * lanes + lane))

    def save(self, line: Expr) -> None:
        for at, register in zip(self._places(line), self.registers, strict=True):
            self.task.arrays["spare"].store([register.value], at)

    def saved(self, line: Expr) -> list[Expr]:
        return [value for at in self._places(line) for value in self.task.arrays["spare"].load(at)]

    def _places(self, line: Expr) -> list[Expr]:
        lanes, count = self.spec.feature_lanes, len(self.registers)
        first = let(
            (i64(line) * self.task.parts + self.unit.part) * (count * lanes) + i64(self.task.feature_lane)
        )
        return [first + n * lanes for n in range(count)]

    def _meet(self) -> None:
        for distance in distances(self.spec.feature_lanes, self.spec.group_lanes):
            self.absorb([of_other_lane(register.value, distance) for register in self.registers])


def whole_rows(task: Task, kind: type[Totals]) -> Iterator[Totals]:
    """Each row's totals in the lanes that store them: first of the rows in one piece, then of the others.

    Pieces are merged in a launch of their own and not by atomics, so the result is the same at every run.
    """
    for unit in task.units():
        (totals := kind(task, unit)).add_unit()
        with when(task.leads(unit)):
            for is_whole in branch(T.LT(unit.spare, T.int32(0))) if task.spec.merges else [True]:
                if is_whole:
                    yield totals
                else:
                    totals.save(unit.spare)
    for unit in task.units("merges") if task.spec.merges else ():
        (totals := kind(task, unit)).add_pieces()
        with when(task.leads(unit)):
            yield totals
