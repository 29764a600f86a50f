"""What all CUDA kernels share: their arguments, and the way from a thread's number to its unit.

A *group* of neighbouring lanes works on one part of one unit. Its feature lanes lie side by side along the
features, and its entry lanes take the unit's steps in turn.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import Expr, i64, let, loop, when
from autosparse.backends.cuda.codegen.memory import Pointer
from autosparse.backends.cuda.codegen.threads import ceiling, divided, i32, launch
from autosparse.backends.cuda.layout import FIELDS
from autosparse.backends.cuda.partial_config import WARP
from autosparse.backends.cuda.plan import SIZES, CudaSpec
from autosparse.ops.iteration import RESULT


@dataclass(frozen=True)
class Run:
    """A work item's steps in one stream."""

    stream: int
    first: Expr
    count: Expr


@dataclass(frozen=True)
class WorkItem:
    """A group that is left over works on the last unit with no steps, and is not real."""

    runs: list[Run]  # one for each of the format's streams
    rows: list[Expr]  # those past the matrix's edge repeat its last
    home: Expr  # the first of them
    spare: Expr  # its line, if it is a piece of a row; otherwise -1
    part: Expr
    is_real: Expr

    @property
    def first(self) -> Expr:
        """The first step, where there is one stream."""
        return self.runs[0].first

    @property
    def count(self) -> Expr:
        """The number of steps, where there is one stream."""
        return self.runs[0].count


class CudaBuilder:
    def __init__(self, spec: CudaSpec) -> None:
        self.spec, iteration = spec, spec.iteration
        self.sizes = {name: T.arg(f"{name}_count", T.int64()) for name in SIZES}
        self.extents = _numbers("extent", iteration.extents)
        self.strides = {
            name: _numbers("stride", s) for name, s in zip(iteration.names, iteration.strides, strict=True)
        }
        self.arrays = {name: Pointer.argument(name, dtype) for name, dtype in spec.arrays.items()}
        self.dense = {
            o.name: Pointer.argument(f"operand{n}", spec.operand_dtype) for n, o in enumerate(spec.operands)
        }
        self.dense |= {RESULT: Pointer.argument(RESULT, spec.result_dtype)}
        self.dense |= {name: self.arrays[name] for name in iteration.names if name not in self.dense}
        self.parts = spec.parts(self.extents)

    def units(self, table: str = "units") -> Iterator[WorkItem]:
        """Launch a kernel over the units, or over the "merges", whose steps are spare lines."""
        spec, count = self.spec, self.sizes[table]
        groups, shares = WARP // spec.group_lanes, spec.shares and table == "units"
        warps = self.sizes["shares"] if shares else ceiling(count * self.parts, groups)
        for block, thread in launch(warps * WARP, spec.warps * WARP):
            self.group, self.lane = divided(thread, spec.group_lanes)  # in the block, and in the group
            self.entry_lane, self.feature_lane = divided(self.lane, spec.feature_lanes)
            if not shares:
                yield self._unit(table, block * (spec.warps * groups) + i64(self.group), count * self.parts)
                continue
            warp = let(block * spec.warps + i64(T.truncdiv(thread, WARP)))
            with when(warp < warps):
                start, end = (let(self.arrays["shares"].array()[warp + n] * self.parts) for n in range(2))
                for turn in loop(ceiling(end - start, groups)):
                    yield self._unit(table, start + turn * groups + i64(T.truncmod(self.group, groups)), end)

    def _unit(self, table: str, item: Expr, end: Expr) -> WorkItem:
        item, height = let(item), self.spec.height
        number, part = divided(let(T.min(item, end - 1)), self.parts)
        if table in self.arrays:
            first, count, home, spare = self.arrays[table].load(number, len(FIELDS))
            spans = [(first, count)]
        else:
            streams, home, spare, spans = len(self.spec.format.steps), number, -1, []
            for stream in range(streams):
                [first], [last] = (
                    self.arrays["pointers"].load((number + n) * streams + stream) for n in range(2)
                )
                spans.append((first, last - first))
        runs = [
            Run(n, first, let(T.Select(item < end, count, i32(0)))) for n, (first, count) in enumerate(spans)
        ]
        home = let(i64(home) * height)
        rows = [home, *(let(T.min(home + n, self.sizes["rows"] - 1)) for n in range(1, height))]
        return WorkItem(runs, rows, home, spare, part, item < end)

    def leads(self, unit: WorkItem) -> Expr:
        """Whether this lane stores what the entry lanes of its group have agreed on."""
        return T.And(unit.is_real, T.EQ(i32(self.entry_lane), i32(0)))


def _numbers(name: str, numbers: tuple[int, ...]) -> list[Expr]:
    return [T.arg(name, T.int64()) if number < 0 else number for number in numbers]
