"""A reduction straight from the caller's indices and sorted row ids, which it checks as it goes."""

from __future__ import annotations

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import (
    Array,
    Expr,
    Register,
    as_long_as,
    branch,
    i64,
    let,
    loop,
    splat,
    when,
)
from autosparse.backends.cpu.codegen import over_features
from autosparse.backends.cpu.codegen.accumulators import NanCheck
from autosparse.backends.cpu.codegen.builder import CpuBuilder
from autosparse.backends.cpu.codegen.row_block import RowBlock, Run

_WINDOW = 16  # ids that are compared at once, so that the end of a short row is found without a branch


class SegmentBuilder(CpuBuilder):
    """A builder whose tasks take equal shares of the entries, and with them each row that starts there."""

    length: Expr  # of the row at hand

    def _find_share(self, number: Expr) -> None:
        self._ids, tasks = self.own["ids"], self.shapes[0]
        self.start, self.first_row = self._next_row(let(self._ids.shape[0] * number // tasks))
        self.stop, end = self._next_row(let(self._ids.shape[0] * (number + 1) // tasks))
        self.row_count = let(T.Select(number + 1 < tasks, end, self.rows) - self.first_row)

    def _next_row(self, entry: Expr) -> tuple[Expr, Expr]:
        """Return the first entry and the number of the first row that has no entry before this one."""
        start, row = Register("int64", 1, entry), Register("int64", 1, i64(0))
        with when(entry > 0):
            before = let(self._ids[entry - 1])
            start.set(self.end_of(before, entry))
            row.set(T.max(T.min(before, self.rows - 1), i64(-1)) + 1)
        return let(start.value), let(row.value)

    def end_of(self, row: Expr, start: Expr) -> Expr:
        """Return the first entry from `start` on that is not in this row."""
        ids, end = self._ids, Register("int64", 1, start)
        last_window, wanted = ids.shape[0] - _WINDOW, splat(T.cast(row, ids.dtype), _WINDOW)

        def found() -> Expr:
            return i64(T.call_extern("int32", "leading_true", T.EQ(ids.load(end.value, _WINDOW), wanted)))

        # A whole window moves on by a constant, so the next need not wait for its count.
        with as_long_as(T.if_then_else(end.value <= last_window, T.EQ(found(), i64(_WINDOW)), False)):
            end.set(end.value + _WINDOW)
        for has_window in branch(end.value <= last_window):
            if has_window:
                end.set(end.value + found())
                continue
            with as_long_as(T.if_then_else(end.value < ids.shape[0], T.EQ(ids[end.value], row), False)):
                end.set(end.value + 1)
        return let(end.value)

    def row_length(self, row: Expr) -> Expr:
        return self.length


def emit(builder: SegmentBuilder) -> Expr:
    """Emit the task, and return its result: 1 if entries are left over, as after a bad index or id."""
    indices, [step] = builder.own["indices"], builder.spec.format.steps
    done = Register("int64", 1, builder.start)
    with when(_all_inside(indices + builder.start, builder.stop - builder.start, builder.columns)):
        # Each row's end is found one row before it is needed.
        ahead = Register("int64", 1, builder.end_of(builder.first_row, builder.start))
        for views in builder.views():
            for row in builder.chunk_rows():
                first = let(done.value)
                builder.length = let(T.min(ahead.value, builder.stop) - first)
                done.set(first + builder.length)
                ahead.set(builder.end_of(row + 1, first + builder.length))
                row_block = RowBlock([Run(step, first, builder.length, indices, 0)], [row], None)
                over_features.reduce_row_block(
                    builder, row_block, views, NanCheck(builder.spec.accumulator, active=False)
                )
    return i64(done.value < builder.stop)


def _all_inside(indices: Array, count: Expr, size: Expr) -> Expr:
    """Return whether all indices are below `size`. It keeps to their own type, so that LLVM fills vectors."""
    last, signs = let(T.cast(size - 1, indices.dtype)), Register(indices.dtype, 1, T.IntImm(indices.dtype, 0))
    for n in loop(count):
        signs.set(signs.value | indices.load(n) | last - indices.load(n))
    return signs.value >= 0
