"""The transposed half of a symmetric product: a block's part in the rows of its columns."""

from __future__ import annotations

from operator import add

from autosparse.backends.codegen.ir import Array, Expr, let, splat, tree
from autosparse.backends.cpu.codegen.accumulators import NanCheck
from autosparse.backends.cpu.codegen.builder import CpuBuilder
from autosparse.backends.cpu.codegen.row_block import RowBlock, Run
from autosparse.backends.cpu.codegen.values import ValueReader
from autosparse.backends.cpu.codegen.views import vector_pieces


class MirroredBlocks:
    """Adds the transposes of one row block's square blocks to rows that its task has already stored.

    The transposes' values lie `mirror_offset` slots after the blocks' own. That is 0 if they are the same.
    """

    def __init__(
        self, builder: CpuBuilder, row_block: RowBlock, dense: Array, result: Array, nan_check: NanCheck
    ) -> None:
        self._lanes, self.result, self._nan_check = builder.spec.lanes, result, nan_check
        self._operand = [let(dense.load(row)) for row in row_block.rows]
        self._offset = let(builder.own["mirror_offset"][0])

    def add(self, values: ValueReader, run: Run, step: Expr) -> None:
        side, first_slot = len(self._operand), run.slot_at(step) + self._offset
        target, sums = self.result + let(run.indices_at(step)[0]), []
        for start, lanes in vector_pieces(side, self._lanes):
            products = [
                values.load(first_slot + row * side + start, lanes) * splat(operand, lanes)
                for row, operand in enumerate(self._operand)
            ]
            total = let(tree(add, products))
            target.store(target.load(start, lanes) + total, start, lanes)
            sums.append((total, lanes))
        self._nan_check.see(sums)
