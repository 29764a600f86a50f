"""A row's accumulators, which are combined across a group's entry lanes and across the pieces of a row."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.entry import Entry
from autosparse.backends.codegen.ir import Expr, Register, as_long_as, branch, i64, let, when
from autosparse.backends.cuda.codegen.builder import CudaBuilder, WorkItem
from autosparse.backends.cuda.codegen.feature_tile import FeatureTile
from autosparse.backends.cuda.codegen.memory import shared_array
from autosparse.backends.cuda.codegen.threads import (
    block_barrier,
    butterfly_distances,
    ceil_divide,
    i32,
    repeat,
    shuffle_xor,
)
from autosparse.backends.cuda.codegen.walk import batches
from autosparse.backends.cuda.partial_config import WARP


class Accumulators(ABC):
    """The registers in which one lane accumulates its part of a work item."""

    def __init__(self, builder: CudaBuilder, item: WorkItem) -> None:
        self.builder, self.spec, self.item = builder, builder.spec, item
        self.tile = FeatureTile(builder, item)
        starts = map(self.tile.arithmetic.constant, self.starts())
        self.registers = [Register(self.spec.accumulator, 1, start) for start in starts]
        self._piece = Register("int32", 1, i32(0))  # its number among the pieces that a block has merged

    @abstractmethod
    def starts(self) -> list[float]:
        """Return what the registers hold before any entry: the spec's `accumulator_count` numbers."""

    @abstractmethod
    def add(self, entries: list[Entry]) -> None: ...

    @abstractmethod
    def combine_with(self, other: Sequence[Expr]) -> None:
        """Combine the registers with what another lane's or piece's registers hold."""

    def add_item(self) -> None:
        for entries in batches(self.builder, self.item):
            self.add(entries)
            self.tile.drop_loads()
        self._reduce_across_lanes()
        if self.spec.merges_in_block:
            with when(self.builder.first_item < self.builder.sizes["shared_items"]):
                self._reduce_across_groups()

    @property
    def is_leader(self) -> Expr:
        """Whether this lane stores the result that it shares with other entry lanes and other pieces."""
        is_first_lane = T.And(self.item.is_real, T.EQ(i32(self.builder.entry_lane), i32(0)))
        return T.And(is_first_lane, T.EQ(self._piece.value, i32(0)))

    def add_partial_results(self) -> None:
        for line in self.scratch_lines():
            self.combine_with(self.saved(line))
        self._reduce_across_lanes()

    def scratch_lines(self) -> Iterator[Expr]:
        """Yield the lines of scratch that this lane reads in a merge."""
        lanes, lane = self.spec.entry_lanes, self.builder.entry_lane
        for iteration in repeat(ceil_divide(self.item.count - lane, lanes)):
            yield let(i64(self.item.first + iteration * lanes + lane))

    def save(self, line: Expr) -> None:
        for at, register in zip(self._places(line), self.registers, strict=True):
            self.builder.arrays["scratch"].store([register.value], at)

    def saved(self, line: Expr) -> list[Expr]:
        return [value for at in self._places(line) for value in self.builder.arrays["scratch"].load(at)]

    def _places(self, line: Expr) -> list[Expr]:
        lanes, count = self.spec.feature_lanes, len(self.registers)
        first = let(
            (i64(line) * self.builder.groups_per_item + self.item.feature_tile) * (count * lanes)
            + i64(self.builder.feature_lane)
        )
        return [first + n * lanes for n in range(count)]

    def _reduce_across_lanes(self) -> None:
        for distance in butterfly_distances(self.spec.feature_lanes, self.spec.group_lanes):
            self.combine_with([shuffle_xor(register.value, distance) for register in self.registers])

    def _reduce_across_groups(self) -> None:
        """Combine the pieces of each row in the block, as a butterfly through shared memory.

        A row has a power of two of them, and the block's first row has the most.
        """
        spec, builder, row = self.spec, self.builder, i32(self.item.first_row)
        slots = spec.warps * WARP // spec.entry_lanes
        rows = shared_array(spec.items_per_block, "int32")
        exchanged = shared_array(len(self.registers) * slots, spec.accumulator)
        is_first_lane = T.EQ(i32(builder.entry_lane), i32(0))

        def slots_of(group: Expr) -> list[Expr]:
            first = let(group * spec.feature_lanes + builder.feature_lane)
            return [first + n * slots for n in range(len(self.registers))]

        with when(
            T.And(
                T.EQ(i32(builder.lane), i32(0)), T.EQ(T.truncmod(builder.group, spec.heads_in_warp), i32(0))
            )
        ):
            rows.store(row, builder.item_in_block)
        block_barrier()
        distance = Register("int32", 1, i32(1))
        with as_long_as(
            T.if_then_else(
                distance.value < spec.items_per_block, T.EQ(rows.load(distance.value), rows.load(0)), False
            )
        ):
            with when(is_first_lane):
                for slot, register in zip(slots_of(builder.group), self.registers, strict=True):
                    exchanged.store(register.value, slot)
            block_barrier()
            with when(T.EQ(rows.load(builder.item_in_block ^ distance.value), row)):
                partner = builder.group ^ distance.value * spec.heads_in_warp
                self.combine_with([let(exchanged.load(slot)) for slot in slots_of(partner)])
                self._piece.set(self._piece.value | builder.item_in_block & distance.value)
            block_barrier()
            distance.set(distance.value * 2)


def accumulate_rows(builder: CudaBuilder, kind: type[Accumulators]) -> Iterator[Accumulators]:
    """Yield each row's accumulators in the lanes that store them: first of whole rows, then of cut ones.

    Pieces are merged in a launch of their own and not by atomics, so the result is the same at every run.
    """
    for item in builder.work_items():
        accumulators = kind(builder, item)
        accumulators.add_item()
        with when(accumulators.is_leader):
            if not builder.spec.merges:
                yield accumulators
                continue
            for is_whole in branch(T.LT(item.scratch_line, T.int32(0))):
                if is_whole:
                    yield accumulators
                else:
                    accumulators.save(item.scratch_line)
    if not builder.spec.merges:
        return
    for item in builder.work_items("merges"):
        accumulators = kind(builder, item)
        accumulators.add_partial_results()
        with when(accumulators.is_leader):
            yield accumulators
