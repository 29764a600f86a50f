"""The arguments that all CUDA kernels share, and the mapping from a thread's number to its work item.

A *group* of neighbouring lanes works on one feature tile of one work item. Its feature lanes lie side by side
along the features, and its entry lanes take the item's steps in turn. A block works on one tile of a run of
items, so that rows with common columns meet in one L1 cache.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import Expr, both, i64, is_static, let
from autosparse.backends.cuda.codegen.memory import Pointer
from autosparse.backends.cuda.codegen.threads import Launches, ceil_divide, divide_with_remainder, i32
from autosparse.backends.cuda.layout import FIELDS
from autosparse.backends.cuda.partial_config import WARP
from autosparse.backends.cuda.plan import SIZES, CudaSpec
from autosparse.ops.iteration import RESULT


@dataclass(frozen=True)
class StepRange:
    """A work item's steps in one stream."""

    stream: int
    first: Expr
    count: Expr


@dataclass(frozen=True)
class WorkItem:
    """What one group works on. A group without work gets an item that has no steps and is not real."""

    ranges: list[StepRange]  # one for each of the format's streams
    rows: list[Expr]  # those past the matrix's edge repeat its last
    scratch_line: Expr  # where a piece of a row leaves its partial result, or -1 for a whole row
    feature_tile: Expr
    is_real: Expr

    @property
    def first_row(self) -> Expr:
        return self.rows[0]

    @property
    def first(self) -> Expr:
        """The first step, where there is one stream."""
        return self.ranges[0].first

    @property
    def count(self) -> Expr:
        """The number of steps, where there is one stream."""
        return self.ranges[0].count


class _Location(NamedTuple):
    """Where a work item lies in the matrix."""

    spans: list[tuple[Expr, Expr]]  # each stream's first step and number of steps
    row_block: Expr
    scratch_line: Expr
    exists: Expr = True


class CudaBuilder:
    """Declares a kernel's arguments, by the names that `CudaProgram` passes them under."""

    def __init__(self, spec: CudaSpec, launches: Launches) -> None:
        self.spec, self.launches, iteration = spec, launches, spec.iteration
        self.sizes = {name: T.arg(f"{name}_count", T.int64()) for name in SIZES}
        self._open_numbers = count()
        self.extents = self._numbers(iteration.extents)
        self.strides = dict(zip(iteration.names, map(self._numbers, iteration.strides), strict=True))
        self.arrays = {name: Pointer.argument(name, dtype) for name, dtype in spec.arrays.items()}
        self.dense = {
            operand.name: Pointer.argument(f"operand{n}", spec.operand_dtype)
            for n, operand in enumerate(spec.operands)
        }
        self.dense[RESULT] = Pointer.argument(RESULT, spec.result_dtype)
        self.dense |= {name: self.arrays[name] for name in iteration.names if name not in self.dense}
        self.groups_per_item = spec.groups_per_item(self.extents)

    def work_items(self, grid: str = "items") -> Iterator[WorkItem]:
        """Launch a kernel over the work items, or over the "merges", whose steps are lines of scratch."""
        spec = self.spec
        for block, thread in self.launches.launch(grid, spec.warps * WARP):
            self.group, self.lane = divide_with_remainder(thread, spec.group_lanes)
            self.entry_lane, self.feature_lane = divide_with_remainder(self.lane, spec.feature_lanes)
            self.item_in_block, head = divide_with_remainder(self.group, spec.heads_in_warp)
            self.first_item, first_tile = self._share_of(block, self.sizes[grid])
            yield self._work_item(grid, self.first_item + i64(self.item_in_block), first_tile + i64(head))

    def _share_of(self, block: Expr, items: Expr) -> tuple[Expr, Expr]:
        """Return a block's first work item and first feature tile."""
        spec = self.spec
        if spec.tile_major:
            tile, run = divide_with_remainder(i32(block), let(i32(ceil_divide(items, spec.items_per_block))))
        else:
            tiles = self.groups_per_item // spec.heads_in_warp
            run, tile = divide_with_remainder(i32(block), tiles if is_static(tiles) else let(i32(tiles)))
        return let(i64(run) * spec.items_per_block), let(i64(tile) * spec.heads_in_warp)

    def _work_item(self, grid: str, position: Expr, feature_tile: Expr) -> WorkItem:
        position, feature_tile, height = let(position), let(feature_tile), self.spec.height
        number = let(T.min(position, self.sizes[grid] - 1))
        if self.spec.piece_length:
            location = self._cut_at_multiples(grid, number)
        elif grid in self.arrays:
            first, length, row_block, scratch_line = self.arrays[grid].load(number, len(FIELDS))
            location = _Location([(first, length)], row_block, scratch_line)
        else:
            location = self._from_pointers(number)
        is_real = both(position < self.sizes[grid], location.exists)
        ranges = [
            StepRange(stream, first, let(T.Select(is_real, length, i32(0))))
            for stream, (first, length) in enumerate(location.spans)
        ]
        first_row = let(i64(location.row_block) * height)
        rows = [first_row, *(let(T.min(first_row + n, self.sizes["rows"] - 1)) for n in range(1, height))]
        return WorkItem(ranges, rows, location.scratch_line, feature_tile, is_real)

    def _from_pointers(self, row_block: Expr) -> _Location:
        streams, pointers, spans = len(self.spec.format.steps), self.arrays["pointers"], []
        for stream in range(streams):
            [first] = pointers.load(row_block * streams + stream)
            [end] = pointers.load((row_block + 1) * streams + stream)
            spans.append((first, end - first))
        return _Location(spans, row_block, -1)

    def _cut_at_multiples(self, grid: str, number: Expr) -> _Location:
        """Locate an item of a CSR matrix whose row lengths the host does not know.

        There is an item and a merge for each entry whose position is a multiple of the piece length, and then
        an item for each row. A long row is done by the multiples within it, the first of which also takes the
        entries before it and does the merge. A short row is done by its own item. The others do not exist.
        """
        length, multiples = self.spec.piece_length, self.sizes["merges"]
        is_piece, entry_rows = number < multiples, self.arrays["entry_rows"].array()
        row = let(T.if_then_else(is_piece, entry_rows[number * length], number - multiples))
        start, end = (let(self.arrays["pointers"].array()[row + n]) for n in range(2))
        is_long, first_piece = end - start > length, let(ceil_divide(start, length))
        is_first = T.EQ(number, first_piece)
        if grid == "merges":
            lines = let(i32(first_piece)), let(i32(ceil_divide(end, length) - first_piece))
            return _Location([lines], row, let(i32(-1)), T.And(is_long, is_first))
        first = let(T.Select(T.And(is_piece, T.Not(is_first)), number * length, start))
        stop = T.Select(is_piece, T.min(end, (number + 1) * length), end)
        scratch_line = let(i32(T.Select(T.And(is_piece, is_long), number, i64(-1))))
        exists = T.Or(T.And(is_piece, is_long), T.Not(T.Or(is_piece, is_long)))
        return _Location([(let(i32(first)), let(i32(stop - first)))], row, scratch_line, exists)

    def _numbers(self, numbers: tuple[int, ...]) -> list[Expr]:
        """Return the extents or strides, with a new argument for each that the spec leaves open."""
        return [
            T.arg(f"open{next(self._open_numbers)}", T.int64()) if number < 0 else number
            for number in numbers
        ]
