"""The inner loops of a reduction whose vectors run over features, in register tiles."""

from __future__ import annotations

from typing import cast

from autosparse.backends.codegen.entry import Entry
from autosparse.backends.codegen.ir import Expr, let, splat, when
from autosparse.backends.cpu.codegen.accumulators import Accumulators, NanCheck
from autosparse.backends.cpu.codegen.arithmetic import Arithmetic
from autosparse.backends.cpu.codegen.builder import CpuBuilder, prefetch
from autosparse.backends.cpu.codegen.row_block import RowBlock, Run
from autosparse.backends.cpu.codegen.values import ValueReader
from autosparse.backends.cpu.codegen.views import Views
from autosparse.ops.formulas import Reduction
from autosparse.ops.iteration import RESULT
from autosparse.ops.terms import VALUE
from autosparse.runtime.arrays import CACHE_LINE

_CHAINS = 8  # independent sums that keep the FMA units busy: two units, four cycles each


def reduce_row_block(
    builder: CpuBuilder,
    row_block: RowBlock,
    views: Views,
    nan_check: NanCheck,
    values: ValueReader | None = None,
) -> None:
    """`values` is given where they may be coded."""
    spec = builder.spec
    for pieces in views.tiles(spec.tile, spec.lanes, spec.components):
        if spec.format.by_columns:
            _Tile(builder, row_block, pieces).scatter()
        else:
            _Tile(builder, row_block, pieces, values).gather(nan_check)


class _Tile:
    """Emits the work on one row block and a few vectors of features."""

    def __init__(
        self, builder: CpuBuilder, row_block: RowBlock, pieces: list[Views], values: ValueReader | None = None
    ) -> None:
        self.values = values
        self.builder, self.spec, self.row_block, self.pieces = builder, builder.spec, row_block, pieces
        self.message = cast(Reduction, builder.spec.formula).message

    def gather(self, nan_check: NanCheck) -> None:
        """Sum the row block's rows in registers, and store them."""
        accumulators = self._new_accumulators()
        accumulators.resume(self.row_block)
        for run in self.row_block.runs:
            self._add_run(accumulators, run)
        accumulators.store(self.row_block.rows, finish=self.builder.finishes_at_once)
        nan_check.see(
            [(register.value, register.lanes) for row in accumulators.registers for register in row]
        )

    def scatter(self) -> None:
        """Add each entry of a column to its row of the result, for a format that goes by columns."""
        [run] = self.row_block.runs
        for step in run.steps():
            [entry], accumulators = self.builder.entries(self.row_block, run, step), self._new_accumulators()
            if self.spec.prefetch:
                self._prefetch_result(run, step)
            accumulators.load([entry.row])
            self._add_column(accumulators, [entry])
            accumulators.store([entry.row])

    def _prefetch_result(self, run: Run, step: Expr) -> None:
        pieces_in_a_line = max(1, CACHE_LINE // (self.pieces[0].lanes * self.spec.itemsize))
        for row in self.builder.later_columns(run, step):
            for piece in self.pieces[::pieces_in_a_line]:
                prefetch(piece[RESULT].line(self.builder.first_row + row))

    def _new_accumulators(self) -> Accumulators:
        return Accumulators(self.builder, self.pieces, len(self.row_block.rows))

    def _add_run(self, accumulators: Accumulators, run: Run) -> None:
        # A narrow tile would wait for each sum before the next, so unrolled steps take turns among copies.
        copies = max(1, min(self.spec.unroll, _CHAINS // (len(self.row_block.rows) * len(self.pieces))))
        turns = [accumulators, *(self._new_accumulators() for _ in range(copies - 1))]
        for size, steps in run.phases(self.spec.unroll):
            for step in steps:
                for n in range(size):
                    self._add_step(turns[n % copies], run, step + n)
        for copy in turns[1:]:
            accumulators.absorb(copy)

    def _add_step(self, accumulators: Accumulators, run: Run, step: Expr) -> None:
        entries = self.builder.entries(self.row_block, run, step)
        if self.spec.prefetch:
            self.builder.prefetch(run, step, self.pieces, self.message)
        if self.spec.masks:
            for entry in entries:
                with when(entry.is_real):
                    self._add_column(accumulators, [entry])
            return
        for column in dict.fromkeys(run.step.columns):
            self._add_column(
                accumulators, [e for e, c in zip(entries, run.step.columns, strict=True) if c == column]
            )

    def _value_at(self, slot: Expr) -> Expr:
        return let(self.values.load(slot, 1) if self.values else self.builder.values.load(slot))

    def _add_column(self, accumulators: Accumulators, entries: list[Entry]) -> None:
        """Add entries of one column. One load of that column's features serves them all."""
        loads_values = self.spec.packs_values and VALUE.name in self.message.operands
        parts = self.spec.components if loads_values else 0
        values = [[self._value_at(e.slot * parts + n) for n in range(parts)] for e in entries]
        by_column = [name for name, operand in self.message.operands.items() if operand.index == "column"]
        for n, piece in enumerate(self.pieces):
            known = {name: let(piece.load(name, entries[0].column)) for name in by_column}
            for entry, value in zip(entries, values, strict=True):
                vectors = [splat(part, piece.lanes) for part in value]
                if self.spec.is_complex:
                    message = Arithmetic(self.spec.accumulator, piece.lanes).times_complex(
                        *vectors, *known.values()
                    )
                else:
                    message = self.builder.evaluate(
                        self.message, piece, entry, known | ({VALUE.name: vectors[0]} if vectors else {})
                    )
                accumulators.add(entry.place, n, message)
