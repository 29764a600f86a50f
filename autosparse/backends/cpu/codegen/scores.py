"""A term that gives one number for each entry and head, worked out for several of them in one vector."""

from __future__ import annotations

from collections.abc import Iterator
from operator import add

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.entry import Entry
from autosparse.backends.codegen.ir import (
    Expr,
    Register,
    constant,
    exchange,
    i64,
    is_static,
    joined,
    let,
    pick,
    splat,
    tree,
)
from autosparse.backends.cpu.codegen.arithmetic import Arithmetic
from autosparse.backends.cpu.codegen.builder import CpuBuilder
from autosparse.backends.cpu.codegen.row_block import Run
from autosparse.backends.cpu.codegen.views import Views, rolled_loop, vector_pieces
from autosparse.ops.iteration import SUMMED
from autosparse.ops.terms import Operand, Term

_UNROLLED = 64  # vector operations, up to which a sum needs no loop

Lane = tuple[Entry, Views]  # an entry, and the views at one head


def scores(builder: CpuBuilder, term: Term, lanes: list[Lane]) -> Expr:
    """Return a vector of the term's value in each of the lanes, whose number is a power of two."""
    dtype = builder.spec.accumulator

    def leaf(part: Term) -> Expr:
        if isinstance(part, Operand):
            return joined([head.load(part.name, entry.line_of(part.index)) for entry, head in lanes], 1)
        if part.function == "length":
            return splat(T.cast(i64(lanes[0][1].extents[SUMMED]), dtype), len(lanes))
        return _sums(builder, part.args[0], lanes)

    return let(Arithmetic(dtype, len(lanes)).evaluate(term, leaf))


def prefetch(builder: CpuBuilder, term: Term, run: Run, step: Expr, heads: list[Views]) -> None:
    pieces = vector_pieces(heads[0].extents[SUMMED], builder.spec.lanes)
    builder.prefetch(run, step, [head.vector(SUMMED, *piece) for head in heads for piece in pieces], term)


def _sums(builder: CpuBuilder, term: Term, lanes: list[Lane]) -> Expr:
    dtype, extent = builder.spec.accumulator, lanes[0][1].extents[SUMMED]
    widths = (
        {n for _, n in vector_pieces(extent, builder.spec.lanes)}
        if is_static(extent)
        else {builder.spec.lanes, 1}
    )
    sums = {n: [Register(dtype, n, constant(0, dtype, n)) for _ in lanes] for n in sorted(widths)}
    for start, width in _vectors(extent, builder.spec.lanes, max(1, _UNROLLED // len(lanes))):
        for (entry, head), total in zip(lanes, sums[width], strict=True):
            total.set(total.value + builder.evaluate(term, head.vector(SUMMED, start, width), entry))
    folded = [_across([total.value for total in totals], width) for width, totals in sums.items()]
    return tree(add, folded) if folded else constant(0, dtype, len(lanes))


def _vectors(extent: Expr, lanes: int, at_once: int) -> Iterator[tuple[Expr, int]]:
    """Loop over an axis as (start, lanes), with no overlap."""
    size = lanes * at_once if is_static(extent) else lanes
    for span in rolled_loop(extent // size):
        yield from ((span * size + start, lanes) for start in range(0, size, lanes))
    done = extent // size * size
    if is_static(extent):
        yield from ((done + start, n) for start, n in vector_pieces(extent - done, lanes))
    else:
        yield from ((done + n, 1) for n in rolled_loop(extent % size))


def _across(vectors: list[Expr], width: int) -> Expr:
    """Return a vector whose lane `n` is the sum of vector `n`. Halving them in pairs shares the work."""
    if (count := len(vectors)) > width:
        return joined([_across(vectors[at : at + width], width) for at in range(0, count, width)], width)
    block = width  # the lanes that hold parts of one sum
    while half := len(vectors) // 2:
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors, block = [let(add(*exchange(a, b, width, block))) for a, b in pairs], block // 2
    [total] = vectors
    while block := block // 2:
        firsts = [lane for lane in range(width) if not lane & block]
        total = let(pick(total, width, firsts) + pick(total, width, [lane + block for lane in firsts]))
        width //= 2
    return total
