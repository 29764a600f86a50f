"""A result for each entry, stored in the caller's order."""

from __future__ import annotations

from typing import cast

from autosparse.backends.codegen.ir import pick, when
from autosparse.backends.cpu.codegen import scores
from autosparse.backends.cpu.codegen.builder import CpuBuilder
from autosparse.backends.cpu.codegen.row_block import RowBlock, Run
from autosparse.backends.cpu.codegen.views import Views, vector_pieces
from autosparse.ops.formulas import PerEntry
from autosparse.ops.iteration import RESULT
from autosparse.ops.terms import Term

_VECTORS = 4  # in each pass of the loop over features


def emit(builder: CpuBuilder) -> None:
    formula = cast(PerEntry, builder.spec.formula)
    for views in builder.views():
        for section, _ in builder.sections():
            panel = builder.from_panel(views, section)
            for row_block in builder.row_blocks(section):
                for run in row_block.runs:
                    (_summing if formula.summed else _featurewise)(
                        builder, formula.result, row_block, run, panel
                    )


def _featurewise(builder: CpuBuilder, term: Term, row_block: RowBlock, run: Run, views: Views) -> None:
    for step in run.steps():
        for entry in builder.entries(row_block, run, step):
            with when(entry.is_real):
                for pieces in views.tiles(_VECTORS * builder.spec.lanes, builder.spec.lanes):
                    for piece in pieces:
                        piece.store(RESULT, entry.number, builder.evaluate(term, piece, entry))


def _summing(builder: CpuBuilder, term: Term, row_block: RowBlock, run: Run, views: Views) -> None:
    spec = builder.spec
    for heads in views.head_blocks(spec.heads_per_vector):
        for size, steps in run.phases(max(1, spec.unroll // len(heads))):
            for step in steps:
                for n in range(size if spec.prefetch else 0):
                    scores.prefetch(builder, term, run, step + n, heads)
                entries = [entry for n in range(size) for entry in builder.entries(row_block, run, step + n)]
                _store_scores(builder, term, [(entry, head) for entry in entries for head in heads])


def _store_scores(builder: CpuBuilder, term: Term, lanes: list[scores.Lane]) -> None:
    """Compute the lanes' results in vectors, and store each alone. LLVM joins stores that are adjacent."""
    for start, count in vector_pieces(len(lanes), builder.spec.lanes):
        vector = scores.scores(builder, term, lanes[start : start + count])
        for n, (entry, head) in enumerate(lanes[start : start + count]):
            with when(entry.is_real):
                head.store(RESULT, entry.number, pick(vector, count, [n]))
