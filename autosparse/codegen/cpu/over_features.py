"""The inner loops for a dense matrix: vectors run over its features, in register tiles."""

from __future__ import annotations

import numpy as np

from autosparse.codegen.compiler import T
from autosparse.codegen.cpu.unit import Entry, NanWatch, Output, Run, Unit, rolled_loop, vector_pieces
from autosparse.codegen.ir import (
    Array,
    Expr,
    Register,
    constant,
    i64,
    let,
    pick,
    splat,
    tree,
    vector_type,
    when,
)
from autosparse.formats.walk import Step
from autosparse.schedule.plan import Spec

_CHAINS = 8  # independent sums that keep the FMA units busy: two units, four cycles each
_LINE_BYTES = 64

Sums = list[list[Register]]  # by row of the unit, then by piece of the tile


def covering_pieces(length: int, lanes: int) -> list[tuple[int, int]]:
    """As `vector_pieces`, but a ragged end is one vector that overlaps the one before it.

    >>> covering_pieces(23, 8)
    [(0, 8), (8, 8), (15, 8)]
    """
    lanes = min(lanes, 1 << length.bit_length() - 1)
    rest = length % lanes
    last = 1 << (rest - 1).bit_length()
    return vector_pieces(length - rest, lanes) + ([(length - last, last)] if rest else [])


def multiply_unit(
    spec: Spec, unit: Unit, dense: Array, stride: int, out: Output, features: int, watch: NanWatch
) -> None:
    """Work through `features` features of a unit, one tile at a time."""
    whole_tiles, rest = divmod(features, spec.tile)
    for tile in rolled_loop(whole_tiles):
        _Tile(spec, dense, stride, tile * spec.tile, spec.tile).emit(unit, out, watch)
    if rest:
        _Tile(spec, dense, stride, features - rest, rest).emit(unit, out, watch)


class _Tile:
    """A unit's rows by a few vectors of features, summed in registers."""

    def __init__(self, spec: Spec, dense: Array, stride: int, start: Expr, length: int) -> None:
        self.spec, self.stride, self.start, self.length = spec, stride, start, length
        self.dense = dense + start
        self.pieces = covering_pieces(length, spec.lanes)
        self.itemsize = np.dtype(spec.dtype).itemsize

    def emit(self, unit: Unit, out: Output, watch: NanWatch) -> None:
        sums = self._new_sums()
        if unit.resumes is not None:
            with when(unit.resumes):
                self._load(sums, unit, out)
        for run in unit.runs:
            self._add_run(sums, run)
        self._store(sums, unit, out)
        watch.see([(register.value, register.lanes) for row in sums for register in row])

    def _new_sums(self) -> Sums:
        dtype, identity = self.spec.dtype, self.spec.op.identity
        rows = range(self.spec.format.height)
        return [[Register(dtype, n, constant(identity, dtype, n)) for _, n in self.pieces] for _ in rows]

    def _add_run(self, sums: Sums, run: Run) -> None:
        unroll, step = self.spec.unroll, run.step
        # A narrow tile would wait for each sum before the next, so unrolled steps take turns among copies.
        copies = max(1, min(unroll, _CHAINS // (len(sums) * len(self.pieces))))
        turns = [sums, *(self._new_sums() for _ in range(copies - 1))]
        for indices, values in run.batches(unroll):
            for n in range(unroll):
                self._add_step(turns[n % copies], step, indices + n * step.indices, values + n * step.values)
        for indices, values in run.rest(unroll):
            self._add_step(sums, step, indices, values)
        for rows in zip(*turns, strict=True):
            for registers in zip(*rows, strict=True):
                registers[0].set(tree(self.spec.op.combine, [register.value for register in registers]))

    def _add_step(self, sums: Sums, step: Step, indices: Array, values: Array) -> None:
        op = self.spec.op
        offsets = [let(indices[n] * self.stride) for n in range(step.indices)]
        if self.spec.prefetch:
            self._prefetch(step, indices)
        for column in dict.fromkeys(step.columns):
            dense_row = self.dense + offsets[column.index] + column.offset * self.stride
            users = [(step.rows[v], let(values.load(v))) for v, c in enumerate(step.columns) if c == column]
            for piece, (start, lanes) in enumerate(self.pieces):
                features = let(dense_row.load(start, lanes))
                for row, value in users:
                    total = sums[row][piece]
                    total.set(op.combine(total.value, op.message(Entry(splat(value, lanes), features))))

    def _prefetch(self, step: Step, indices: Array) -> None:
        for n in range(step.indices):
            ahead = T.min(i64(n + self.spec.prefetch), indices.size - 1 - indices.start)
            dense_row = self.dense + let(indices[ahead] * self.stride)
            for start in range(0, self.length, _LINE_BYTES // self.itemsize):
                read, keep, data = T.int32(0), T.int32(3), T.int32(1)
                T.evaluate(
                    T.call_llvm_intrin("void", "llvm.prefetch", dense_row.address(start), read, keep, data)
                )

    def _load(self, sums: Sums, unit: Unit, out: Output) -> None:
        for row, registers in zip(unit.rows, sums, strict=True):
            for target in out.row(row):
                for (start, lanes), register in zip(self.pieces, registers, strict=True):
                    register.set(target.load(self.start + start, lanes))

    def _store(self, sums: Sums, unit: Unit, out: Output) -> None:
        for row, registers in reversed(list(zip(unit.rows, sums, strict=True))):
            for target in out.row(row):
                for (start, lanes), register in zip(self.pieces, registers, strict=True):
                    if self.spec.stream:
                        self._stream(target + self.start + start, register)
                    else:
                        target.store(register.value, self.start + start, lanes)

    def _stream(self, target: Array, register: Register) -> None:
        lanes = 16 // self.itemsize
        for at in range(0, register.lanes, lanes):
            bits = T.reinterpret(
                vector_type("int32", 4), pick(register.value, register.lanes, range(at, at + lanes))
            )
            T.evaluate(T.call_extern("int32", "stream", target.address(at), bits))
