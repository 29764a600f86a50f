"""What all kernels share: their arguments, and the walk from a task's number down to its entries.

A kernel is a serial function, `task(task, thread, *arguments, *operands, out)`, that the pool calls once
for each chunk of rows and band of features.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import product

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.entry import Entry
from autosparse.backends.codegen.ir import Array, Expr, branch, i64, is_static, let, loop
from autosparse.backends.cpu import layout, plan
from autosparse.backends.cpu.codegen.arithmetic import Arithmetic
from autosparse.backends.cpu.codegen.row_block import RowBlock, Run
from autosparse.backends.cpu.codegen.views import View, Views
from autosparse.ops.iteration import INNER, RESULT, SUMMED
from autosparse.ops.terms import VALUE, Term

_PER_THREAD = ("packed", "staged")
_LINE_BYTES = 64
_FAR = 32  # entries ahead, from which a prefetch is taken to come from memory
_ALIGNMENT = 16  # elements


class CpuBuilder:
    """Declares a kernel's arguments, and emits the loops over its task's sections and row blocks."""

    def __init__(self, spec: plan.CpuSpec) -> None:
        self.spec = spec
        number, thread = T.arg("task", T.int64()), T.arg("thread", T.int64())
        last = (*_PER_THREAD, *spec.row_buffers) if spec.scratch_last else ()

        def declare(names: Iterable[str]) -> dict[str, Array]:
            return {
                name: Array.argument(name, spec.arguments[name], 2 if name in _PER_THREAD else 1)
                for name in names
            }

        own = declare(name for name in spec.arguments if name not in last)
        self.dense = {o.name: Array.argument(f"operand_{o.name}", spec.operand_dtype) for o in spec.operands}
        self.dense[RESULT] = Array.argument(RESULT, spec.result_dtype)
        own |= declare(name for name in spec.arguments if name in last)
        self.own = {name: array.line(thread) if name in _PER_THREAD else array for name, array in own.items()}
        if VALUE.name in self.own:
            self.values = self.dense[VALUE.name] = self.own[VALUE.name]
        sizes = self.own["sizes"]
        self.rows, self.columns = let(sizes[plan.ROWS]), let(sizes[plan.COLUMNS])
        self.shapes = sizes + plan.SHAPES
        self._find_share(number)
        for name, size in spec.row_buffers.items():
            start = self.own["row_buffer_starts"][self.chunk] * size + self.chunk * plan.ROW_BUFFER_GAP
            self.own[name] += let(start // _ALIGNMENT * _ALIGNMENT)

    def _find_share(self, number: Expr) -> None:
        spec, chunks = self.spec, self.own["chunks"].shape[0] - 1
        self.chunk = let(number % chunks) if spec.band else number
        self.first_feature = let(number // chunks * spec.band) if spec.band else 0
        self.first_row = let(self.own["bounds"][self.chunk])
        self.row_count = let(self.own["bounds"][self.chunk + 1] - self.first_row)

    @property
    def finishes_at_once(self) -> bool:
        """Whether a reduction's rows are finished as they are stored, and not in a pass of their own."""
        spec = self.spec
        at_once = spec.format.whole_rows and not spec.panels and not spec.transposed
        return spec.formula.finishes and at_once

    def views(self) -> Iterator[Views]:
        """Yield the dense arrays' views: with symbolic shapes, once for each way to broadcast."""
        iteration = self.spec.iteration
        numbers = [*iteration.extents, *(stride for strides in iteration.strides for stride in strides)]
        read = (n if n >= 0 else let(self.shapes[at]) for at, n in enumerate(numbers))
        extents, views = tuple(next(read) for _ in iteration.extents), {}
        for name in iteration.names:
            line_stride, *strides = (next(read) for _ in range(1 + len(extents)))
            views[name] = View(self.dense[name], line_stride, tuple(strides))
        choices = [(name, axis) for axis in (SUMMED, INNER) for name in iteration.names]
        yield from self._settled(Views(extents, views), choices)

    def _settled(self, views: Views, choices: list[tuple[str, int]]) -> Iterator[Views]:
        """Make these strides 0 or 1 in the code, since a vector is loaded differently for each."""
        if not choices:
            yield views
            return
        (name, axis), *later = choices
        view, others = views[name], [other for other in views.by_name if other not in (name, RESULT)]
        if is_static(view.strides[axis]):
            strides: Iterator[int] = iter([view.strides[axis]])
        elif name == RESULT or not self._runs_along(name, axis):
            strides = iter([int(name == RESULT)])
        elif all(is_static(views[o].strides[axis], 0) or not self._runs_along(o, axis) for o in others):
            strides = iter([1])
        else:
            strides = map(int, branch(T.Or(view.strides[axis] > 0, views.extents[axis] <= 1)))
        for stride in strides:
            settled = list(view.strides)
            settled[axis] = stride
            yield from self._settled(views.having(name, replace(view, strides=tuple(settled))), later)

    def _runs_along(self, name: str, axis: int) -> bool:
        scalar = any(operand.name == name and operand.scalar for operand in self.spec.operands)
        return not scalar and self.spec.formula.aligned(name, (2,))[axis] == 2

    def row_length(self, row: Expr) -> Expr:
        return self.own["indptr"][row + 1] - self.own["indptr"][row]

    def chunk_rows(self) -> Iterator[Expr]:
        for n in loop(self.row_count):
            yield let(self.first_row + n)

    def sections(self) -> Iterator[tuple[Array, Expr | None]]:
        """Loop over the chunk's sections, each with whether the result already holds part of its rows."""
        spec, chunks = self.spec, self.own["chunks"]
        fields = layout.STREAMS + len(layout.BASES) * len(spec.format.steps)
        first = let(chunks[self.chunk])
        for n in loop(chunks[self.chunk + 1] - first):
            resumes = None if spec.format.whole_rows else True
            if spec.panels:
                resumes = n > 0
            yield self.own["sections"] + let((first + n) * fields), resumes

    def first_column(self, section: Array) -> Expr:
        return let(section[layout.FIRST_COLUMN]) if self.spec.panels else 0

    def from_panel(self, views: Views, section: Array) -> Views:
        """Return the views moved to the section's panel, from whose first column its indices count."""
        first = self.first_column(section)
        for name in (operand.name for operand in self.spec.operands if operand.index == "column"):
            views = views.having(name, replace(views[name], array=views[name].line(first)))
        return views

    def row_blocks(self, section: Array, resumes: Expr | None = None) -> Iterator[RowBlock]:
        """Loop over a section's row blocks. If the format goes by columns, their `rows` hold a column."""
        spec, height = self.spec, self.spec.format.height
        first_row = let(section[layout.FIRST_ROW])
        streams = []
        for n, step in enumerate(spec.format.steps):
            bases = section + (layout.STREAMS + n * len(layout.BASES))
            pointers = self.own["pointers"] + let(bases[layout.POINTER_BASE])
            indices = self.own["indices"] + let(bases[layout.INDEX_BASE])
            streams.append((step, pointers, indices, let(bases[layout.VALUE_BASE])))
        for row_block in loop(section[layout.ROW_BLOCKS]):
            runs = []
            for step, pointers, indices, first_slot in streams:
                first = let(pointers[row_block])
                count = pointers[row_block + 1] - first
                count = let(count if spec.trusts_pointers else T.max(count, i64(0)))
                runs.append(Run(step, first, count, indices, first_slot))
            row = first_row + row_block * height
            if spec.maps_rows:
                rows = [self.own["rows"][row + n] for n in range(height)]
                if not spec.vector_operand:  # whose many rows are read late, lest they be spilt
                    rows = list(map(let, rows))
            else:
                rows = [let(row), *(let(T.min(row + n, self.rows - 1)) for n in range(1, height))]
            yield RowBlock(runs, rows, resumes, row_block)

    def entries(self, row_block: RowBlock, run: Run, step: Expr) -> list[Entry]:
        """Return an entry for each of the step's values."""
        indices = [let(run.indices_at(step)[n]) for n in range(run.step.indices)]
        offsets = self.own["offsets"] + run.slot_at(step) if run.step.window else ()
        entries = []
        for value, (place, column) in enumerate(run.step.decode(indices, offsets)):
            slot, row = run.slot_at(step) + value, row_block.rows[place]
            if self.spec.format.by_columns:
                row, column = self.first_row + column, row
            number = let(self.own["entries"][slot]) if self.spec.maps_entries else slot
            entry = Entry(row, column, number, place, slot)
            if self.spec.masks:
                entry = replace(entry, number=T.max(number, i64(0)), is_real=number >= 0)
            entries.append(entry)
        return entries

    def evaluate(self, term: Term, piece: Views, entry: Entry, known: Mapping[str, Expr] = {}) -> Expr:
        """Emit one vector of a term, loading those of its operands that are not `known`."""
        return Arithmetic(self.spec.accumulator, piece.lanes).evaluate(
            term, lambda o: known[o.name] if o.name in known else piece.load(o.name, entry.line_of(o.index))
        )

    def later_columns(self, run: Run, step: Expr) -> Iterator[Expr]:
        """Yield the indices that lie the prefetch distance after the step's."""
        indices = run.indices_at(step)
        for n in range(run.step.indices):
            yield let(indices[T.min(i64(n + self.spec.prefetch), indices.shape[0] - 1 - indices.start)])

    def prefetch(self, run: Run, step: Expr, pieces: list[Views], term: Term) -> None:
        """Prefetch what a later step will read by column, once for each cache line of the pieces."""
        offsets = sorted({column.offset for column in run.step.columns})
        for column, offset in product(self.later_columns(run, step), offsets):
            for name in (name for name, operand in term.operands.items() if operand.index == "column"):
                for piece in pieces[:: max(1, _LINE_BYTES // (pieces[0].lanes * self.spec.itemsize))]:
                    prefetch(piece[name].line(column + offset))
                if self.spec.prefetch >= _FAR:  # rows that are off the cache lines reach into one more
                    prefetch(pieces[-1][name].line(column + offset) + (pieces[-1].lanes - 1))


def prefetch(array: Array) -> None:
    """Ask for the cache line at which the array starts. An address outside the array does no harm."""
    read, keep, data = T.int32(0), T.int32(3), T.int32(1)
    T.evaluate(T.call_llvm_intrin("void", "llvm.prefetch", array.address(), read, keep, data))
