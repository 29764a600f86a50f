"""A work item's entries, a batch at a time.

No load is skipped. A lane that has run out reads its item's last step again, as an entry that is not real.
So a batch has no branch, and all of its loads are in flight at once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.entry import Entry
from autosparse.backends.codegen.ir import Expr, both, let
from autosparse.backends.cuda.codegen.builder import CudaBuilder, StepRange, WorkItem
from autosparse.backends.cuda.codegen.memory import shared_array
from autosparse.backends.cuda.codegen.threads import ceil_divide, i32, repeat, warp_barrier, warp_max
from autosparse.backends.cuda.layout import BASES, INDEX_BASE, MASK_BASE, MASK_BITS, SLOT_BASE
from autosparse.backends.cuda.partial_config import WARP
from autosparse.dtypes import numpy_dtype
from autosparse.formats.csr import Csr
from autosparse.matrix.integers import ceil_div
from autosparse.ops.terms import VALUE

_WIDEST_LOAD = 16  # bytes


def batches(builder: CudaBuilder, item: WorkItem) -> Iterator[list[Entry]]:
    if builder.spec.stage:
        yield from _staged(builder, item)
        return
    for steps in item.ranges:
        yield from _direct(builder, item, steps)


def _direct(builder: CudaBuilder, item: WorkItem, steps: StepRange) -> Iterator[list[Entry]]:
    """Yield batches whose entry lanes read neighbouring steps."""
    spec, count = builder.spec, steps.count
    for number in _rounds(builder, count):
        batch = [
            let((number * spec.unroll + n) * spec.entry_lanes + builder.entry_lane)
            for n in range(spec.unroll)
        ]
        yield [
            replace(entry, is_real=both(step < count, entry.is_real))
            for step in batch
            for entry in _read(builder, item, steps, T.min(step, count - 1))
        ]


def _rounds(builder: CudaBuilder, count: Expr) -> Iterator[Expr]:
    spec = builder.spec
    rounds = ceil_divide(count, spec.entry_lanes * spec.unroll)
    if spec.formula.summed and spec.feature_lanes > 1:  # each entry's sum is shuffled
        rounds = warp_max(rounds, spec.group_lanes)
    return repeat(rounds)


def _read(builder: CudaBuilder, item: WorkItem, steps: StepRange, step: Expr) -> list[Entry]:
    """Return a step's entries. Step -1, of a range that has none, is another range's."""
    spec, arrays = builder.spec, builder.arrays
    shape, stride = spec.format.steps[steps.stream], 1
    if spec.format.is_sliced:  # a lane has one row of the slice, whose steps lie apart
        shape, stride = Csr().steps[0], spec.format.height
    at = let(T.max(steps.first + step * stride, i32(0)))
    bases = [
        arrays["bases"].load(steps.stream * len(BASES) + n)[0] if "bases" in arrays else 0 for n in BASES
    ]

    def step_of(table: str, base: int, length: int) -> list[Expr]:
        if "bases" in arrays:
            return [arrays[table].load(bases[base] + at * length + n)[0] for n in range(length)]
        width = math.gcd(length, _WIDEST_LOAD // numpy_dtype(arrays[table].dtype).itemsize)
        vectors = (arrays[table].load(at * (length // width) + n, width) for n in range(length // width))
        return [element for vector in vectors for element in vector]

    masks = step_of("masks", MASK_BASE, ceil_div(shape.values, MASK_BITS)) if spec.masks else []
    reads_values = VALUE.name in arrays and VALUE.name not in builder.dense
    values = step_of(VALUE.name, SLOT_BASE, shape.values) if reads_values and spec.packs_values else []
    entries = []
    for n, (place, column) in enumerate(shape.decode(step_of("indices", INDEX_BASE, shape.indices))):
        slot = number = bases[SLOT_BASE] + at * shape.values + n
        if spec.maps_entries:
            number = let(T.max(*arrays["entries"].load(slot), i32(0)))
        value = None
        if reads_values:
            value = values[n] if values else arrays[VALUE.name].load(number)[0]
        is_real = (masks[n // MASK_BITS] & (1 << n % MASK_BITS)) > 0 if masks else True
        entries.append(Entry(item.rows[place], column, number, place, slot, value, is_real))
    return entries


def _staged(builder: CudaBuilder, item: WorkItem) -> Iterator[list[Entry]]:
    """Yield batches through shared memory: the group loads some steps together, and each lane reads all."""
    spec, lanes = builder.spec, builder.spec.group_lanes
    size = max(min(4 * lanes, WARP), spec.entry_lanes * spec.unroll)
    dtypes = {"column": "int32"}
    by_entry = [name for name, operand in spec.formula.operands.items() if operand.index == "entry"]
    if spec.formula.per_entry or builder.dense.keys() & by_entry:
        dtypes["number"] = "int32"
    if VALUE.name in builder.arrays and VALUE.name not in builder.dense:
        dtypes["value"] = spec.accumulator
    pitch = size + 4  # so that groups read different banks, and a lane's steps stay aligned for one load
    stage = {
        name: shared_array(spec.warps * WARP // lanes * pitch, dtype) + builder.group * pitch
        for name, dtype in dtypes.items()
    }

    def read(step: Expr, count: Expr) -> Entry:
        fields = {name: let(array.load(step)) for name, array in stage.items()}
        return Entry(item.first_row, **fields, is_real=step < count)

    for chunk in repeat(warp_max(ceil_divide(item.count, size), lanes)):
        for at in (builder.lane + start for start in range(0, size, lanes)):
            [entry] = _read(builder, item, item.ranges[0], T.min(chunk * size + at, item.count - 1))
            for name, array in stage.items():
                array.store(getattr(entry, name), at)
        warp_barrier()
        count = let(T.min(item.count - chunk * size, i32(size)))
        for number in _rounds(builder, count):
            first = let((number * spec.entry_lanes + builder.entry_lane) * spec.unroll)
            yield [read(first + n, count) for n in range(spec.unroll)]
        warp_barrier()
