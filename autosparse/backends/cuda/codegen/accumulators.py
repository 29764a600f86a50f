"""A row's running totals, and how they meet: among a group's entry lanes, and among the pieces of a row."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.entry import Entry
from autosparse.backends.codegen.ir import Expr, Register, branch, i64, let, when
from autosparse.backends.cuda.codegen.builder import CudaBuilder, WorkItem
from autosparse.backends.cuda.codegen.part import Part
from autosparse.backends.cuda.codegen.threads import ceiling, distances, of_other_lane, times
from autosparse.backends.cuda.codegen.walk import batches


class Accumulators(ABC):
    """One lane's share of a unit's totals."""

    def __init__(self, builder: CudaBuilder, unit: WorkItem) -> None:
        self.builder, self.spec, self.unit, self.part = builder, builder.spec, unit, Part(builder, unit)
        starts = map(self.part.arithmetic.constant, self.starts())
        self.registers = [Register(self.spec.accumulator, 1, start) for start in starts]

    @abstractmethod
    def starts(self) -> list[float]:
        """What the registers hold before any entry: `Spec.totals` numbers."""

    @abstractmethod
    def add(self, entries: list[Entry]) -> None: ...

    @abstractmethod
    def absorb(self, other: Sequence[Expr]) -> None:
        """Take in what another lane's or piece's registers hold."""

    def add_unit(self) -> None:
        for entries in batches(self.builder, self.unit):
            self.add(entries)
            self.part.forget()
        self._meet()

    def add_pieces(self) -> None:
        for line in self.spare_lines():
            self.absorb(self.saved(line))
        self._meet()

    def spare_lines(self) -> Iterator[Expr]:
        """This lane's, of a unit that is a merge."""
        lanes, lane = self.spec.entry_lanes, self.builder.entry_lane
        for turn in times(ceiling(self.unit.count - lane, lanes)):
            yield let(i64(self.unit.first + turn * lanes + lane))

    def save(self, line: Expr) -> None:
        for at, register in zip(self._places(line), self.registers, strict=True):
            self.builder.arrays["spare"].store([register.value], at)

    def saved(self, line: Expr) -> list[Expr]:
        return [value for at in self._places(line) for value in self.builder.arrays["spare"].load(at)]

    def _places(self, line: Expr) -> list[Expr]:
        lanes, count = self.spec.feature_lanes, len(self.registers)
        first = let(
            (i64(line) * self.builder.parts + self.unit.part) * (count * lanes)
            + i64(self.builder.feature_lane)
        )
        return [first + n * lanes for n in range(count)]

    def _meet(self) -> None:
        for distance in distances(self.spec.feature_lanes, self.spec.group_lanes):
            self.absorb([of_other_lane(register.value, distance) for register in self.registers])


def whole_rows(builder: CudaBuilder, kind: type[Accumulators]) -> Iterator[Accumulators]:
    """Each row's totals in the lanes that store them: first of the rows in one piece, then of the others.

    Pieces are merged in a launch of their own and not by atomics, so the result is the same at every run.
    """
    for unit in builder.units():
        (totals := kind(builder, unit)).add_unit()
        with when(builder.leads(unit)):
            for is_whole in branch(T.LT(unit.spare, T.int32(0))) if builder.spec.merges else [True]:
                if is_whole:
                    yield totals
                else:
                    totals.save(unit.spare)
    for unit in builder.units("merges") if builder.spec.merges else ():
        (totals := kind(builder, unit)).add_pieces()
        with when(builder.leads(unit)):
            yield totals
