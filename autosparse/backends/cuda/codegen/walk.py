"""A unit's entries, a batch at a time.

No load is skipped. A lane that has run out reads its unit's last step again, as an entry that is not real.
So a batch has no branch, and all of its loads are in flight at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import Expr, both, let
from autosparse.backends.cuda.codegen.builder import CudaBuilder, WorkItem
from autosparse.backends.cuda.codegen.memory import shared_array
from autosparse.backends.cuda.codegen.threads import barrier, ceiling, i32, most_in_warp, times
from autosparse.backends.cuda.layout import MASK_BITS
from autosparse.backends.cuda.partial_config import WARP
from autosparse.ops.terms import VALUE


@dataclass(frozen=True)
class Entry:
    place: int  # of its row, in the unit
    row: Expr
    column: Expr = None
    number: Expr = None  # in the caller's order
    value: Expr = None  # unless the values have features
    is_real: Expr = True

    def line_of(self, index: str) -> Expr:
        """Where an operand with this kind of index is read."""
        return self.number if index == "entry" else getattr(self, index)


def batches(builder: CudaBuilder, unit: WorkItem) -> Iterator[list[Entry]]:
    if builder.spec.stage:
        return _staged(builder, unit)
    return _batches(builder, unit.count, partial(_read, builder, unit))


def _batches(builder: CudaBuilder, count: Expr, read: Callable[[Expr], list[Entry]]) -> Iterator[list[Entry]]:
    spec = builder.spec
    rounds = ceiling(count, spec.entry_lanes * spec.unroll)
    if spec.formula.summed and spec.feature_lanes > 1:  # each entry's sum is shuffled
        rounds = most_in_warp(rounds, spec.group_lanes)
    for turn in times(rounds):
        steps = [
            let((turn * spec.unroll + n) * spec.entry_lanes + builder.entry_lane) for n in range(spec.unroll)
        ]
        yield [
            replace(entry, is_real=both(step < count, entry.is_real))
            for step in steps
            for entry in read(T.min(step, count - 1))
        ]


def _read(builder: CudaBuilder, unit: WorkItem, step: Expr) -> list[Entry]:
    """Step -1, of a unit that has none, is some other unit's."""
    spec, arrays, [shape] = builder.spec, builder.arrays, builder.spec.format.steps
    at = let(T.max(unit.first + step * shape.indices, i32(0)))
    values = shape.values if spec.masks else 1
    [index] = arrays["indices"].load(at)
    columns = {column.offset: let(index + column.offset) for column in shape.columns}
    words = -(-values // MASK_BITS) * spec.masks
    masks = [word for n in range(words) for word in arrays["masks"].load(at * words + n)]
    entries = []
    for n, place, column in zip(range(values), shape.rows, shape.columns, strict=False):
        slot = number = at * values + n
        if spec.maps_entries:
            number = let(T.max(*arrays["entries"].load(slot), i32(0)))
        value = None
        if VALUE.name in arrays and VALUE.name not in builder.dense:
            [value] = arrays[VALUE.name].load(slot if spec.packs_values else number)
        is_real = masks[n // MASK_BITS] & 1 << n % MASK_BITS > 0 if masks else True
        entries.append(Entry(place, unit.rows[place], columns[column.offset], number, value, is_real))
    return entries


def _staged(builder: CudaBuilder, unit: WorkItem) -> Iterator[list[Entry]]:
    """The group reads a run of steps together into shared memory, and then each lane reads them all."""
    spec, lanes = builder.spec, builder.spec.group_lanes
    size = min(4 * lanes, WARP)
    dtypes = {"column": "int32"}
    by_entry = [name for name, operand in spec.formula.operands.items() if operand.index == "entry"]
    if spec.formula.per_entry or builder.dense.keys() & by_entry:
        dtypes["number"] = "int32"
    if VALUE.name in builder.arrays and VALUE.name not in builder.dense:
        dtypes["value"] = spec.arithmetic
    pitch = size + 1  # so that groups read different banks
    stage = {
        name: shared_array(spec.warps * WARP // lanes * pitch, dtype) + builder.group * pitch
        for name, dtype in dtypes.items()
    }

    def read(step: Expr) -> list[Entry]:
        at = let(T.max(step, i32(0)))
        return [Entry(0, unit.home, **{name: let(array.load(at)) for name, array in stage.items()})]

    for run in times(most_in_warp(ceiling(unit.count, size), lanes)):
        for at in (builder.lane + start for start in range(0, size, lanes)):
            [entry] = _read(builder, unit, T.min(run * size + at, unit.count - 1))
            for name, array in stage.items():
                array.store(getattr(entry, name), at)
        barrier()
        yield from _batches(builder, let(T.min(unit.count - run * size, i32(size))), read)
        barrier()
