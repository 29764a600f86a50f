"""The inner loops of a reduction whose vectors run over features, in register tiles."""

from __future__ import annotations

from typing import cast

from autosparse.backends.codegen.entry import Entry
from autosparse.backends.codegen.ir import Expr, let, splat, when
from autosparse.backends.cpu.codegen.accumulators import Accumulators, NanWatch
from autosparse.backends.cpu.codegen.arithmetic import Arithmetic
from autosparse.backends.cpu.codegen.builder import CpuBuilder
from autosparse.backends.cpu.codegen.row_block import RowBlock, Run
from autosparse.backends.cpu.codegen.views import Views
from autosparse.ops.formulas import Reduction
from autosparse.ops.terms import VALUE

_CHAINS = 8  # independent sums that keep the FMA units busy: two units, four cycles each


def reduce_unit(builder: CpuBuilder, unit: RowBlock, views: Views, watch: NanWatch) -> None:
    spec = builder.spec
    for pieces in views.tiles(spec.tile, spec.lanes, 1 + spec.is_complex):
        if spec.format.by_columns:
            _Tile(builder, unit, pieces).scatter()
        else:
            _Tile(builder, unit, pieces).gather(watch)


class _Tile:
    """A unit by a few vectors of features."""

    def __init__(self, builder: CpuBuilder, unit: RowBlock, pieces: list[Views]) -> None:
        self.builder, self.spec, self.unit, self.pieces = builder, builder.spec, unit, pieces
        self.message = cast(Reduction, builder.spec.formula).message

    def gather(self, watch: NanWatch) -> None:
        """The unit is some rows, which are summed in registers."""
        totals = self._new_totals()
        totals.resume(self.unit)
        for run in self.unit.runs:
            self._add_run(totals, run)
        totals.store(self.unit.rows, finish=self.builder.finishes_at_once)
        watch.see([(register.value, register.lanes) for row in totals.registers for register in row])

    def scatter(self) -> None:
        """The unit is a column, whose entries each add to another row of the result."""
        [run] = self.unit.runs
        for step in run.steps():
            [entry], totals = self.builder.entries(self.unit, run, step), self._new_totals()
            totals.load([entry.row])
            self._add_column(totals, [entry])
            totals.store([entry.row])

    def _new_totals(self) -> Accumulators:
        return Accumulators(self.builder, self.pieces, len(self.unit.rows))

    def _add_run(self, totals: Accumulators, run: Run) -> None:
        # A narrow tile would wait for each sum before the next, so unrolled steps take turns among copies.
        copies = max(1, min(self.spec.unroll, _CHAINS // (len(self.unit.rows) * len(self.pieces))))
        turns = [totals, *(self._new_totals() for _ in range(copies - 1))]
        for size, steps in run.phases(self.spec.unroll):
            for step in steps:
                for n in range(size):
                    self._add_step(turns[n % copies], run, step + n)
        for copy in turns[1:]:
            totals.absorb(copy)

    def _add_step(self, totals: Accumulators, run: Run, step: Expr) -> None:
        entries = self.builder.entries(self.unit, run, step)
        if self.spec.prefetch:
            self.builder.prefetch(run, step, self.pieces, self.message)
        if self.spec.masks:
            for entry in entries:
                with when(entry.is_real):
                    self._add_column(totals, [entry])
            return
        for column in dict.fromkeys(run.step.columns):
            self._add_column(
                totals, [e for e, c in zip(entries, run.step.columns, strict=True) if c == column]
            )

    def _add_column(self, totals: Accumulators, entries: list[Entry]) -> None:
        """Add entries of one column. One load of that column's features serves them all."""
        parts = (1 + self.spec.is_complex) * (self.spec.packs_values and VALUE.name in self.message.operands)
        values = [[let(self.builder.values.load(e.slot * parts + n)) for n in range(parts)] for e in entries]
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
                totals.add(entry.place, n, message)
