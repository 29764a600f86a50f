"""The inner loops for a dense vector: vectors run over the entries, as a step has them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from autosparse.codegen.cpu.unit import Entry, NanWatch, Output, Run, Unit, vector_pieces
from autosparse.codegen.ir import (
    Array,
    Expr,
    Register,
    branch,
    constant,
    let,
    pick,
    tree,
    vector_of,
    when,
)
from autosparse.formats.walk import Column, Step
from autosparse.schedule.plan import Spec

Lanes = tuple[int, ...]  # the row of the unit that each lane of a vector adds to
Partial = tuple[Lanes, Expr]


def multiply_unit(spec: Spec, unit: Unit, dense: Array, out: Output, watch: NanWatch) -> None:
    partials = [partial for run in unit.runs for partial in _sum_run(spec, run, dense)]
    totals = _fold(spec, partials)
    watch.see([(total, len(rows)) for rows, total in totals])
    if spec.maps_rows or not _in_row_order(totals) or len(unit.rows) == 1:
        _store_each_row(spec, unit, totals, out)
        return
    for is_full in branch(unit.rows[0] + len(unit.rows) <= out.real.shape[0]):
        if is_full:
            for rows, total in totals:
                out.real.store(total, unit.rows[0] + rows[0], len(rows))
        else:
            _store_each_row(spec, unit, totals, out)


def _sum_run(spec: Spec, run: Run, dense: Array) -> list[Partial]:
    """An unrolled batch of steps is one wide step, so a CSR row fills vectors too."""
    phases = [(_repeated(run.step, spec.unroll), run.batches(spec.unroll))]
    if spec.unroll > 1:
        phases.append((run.step, run.rest(spec.unroll)))
    partials: list[Partial] = []
    for step, steps in phases:
        pieces = vector_pieces(step.values, spec.lanes)
        sums = [Register(spec.dtype, n, constant(spec.op.identity, spec.dtype, n)) for _, n in pieces]
        for indices, values in steps:
            for (start, lanes), total in zip(pieces, sums, strict=True):
                operand = _read(dense, indices, step.columns[start : start + lanes])
                message = spec.op.message(Entry(values.load(start, lanes), operand))
                total.set(spec.op.combine(total.value, message))
        partials += [
            (tuple(step.rows[at : at + n]), s.value) for (at, n), s in zip(pieces, sums, strict=True)
        ]
    return partials


def _repeated(step: Step, times: int) -> Step:
    columns = [Column(c.index + n * step.indices, c.offset) for n in range(times) for c in step.columns]
    return Step(step.indices * times, step.rows * times, columns)


def _read(dense: Array, indices: Array, columns: Sequence[Column]) -> Expr:
    """The dense vector at these columns, by the cheapest loads that their shape allows."""
    first = columns[0]
    if all(column.index == first.index for column in columns):
        low, high = min(c.offset for c in columns), max(c.offset for c in columns)
        span = dense.load(indices[first.index] + low, high - low + 1)
        return pick(span, high - low + 1, [column.offset - low for column in columns])
    # Scalar loads: the hardware gather took 1.2 to 1.7 times as long on Zen 3.
    return vector_of([dense.load(indices[column.index] + column.offset) for column in columns])


def _fold(spec: Spec, partials: list[Partial]) -> list[Partial]:
    """Combine partial sums as far as whole vectors allow, so that few lanes are left to take out."""
    alike: dict[Lanes, list[Expr]] = defaultdict(list)
    for rows, value in partials:
        alike[rows].append(value)
    folded = []
    while alike:
        rows = max(alike, key=len)
        total = let(tree(spec.op.combine, alike.pop(rows)))
        lanes = range(len(rows))
        halves = (lanes[: len(rows) // 2], lanes[len(rows) // 2 :]), (lanes[::2], lanes[1::2])
        for left, right in halves:
            if (narrow := tuple(rows[n] for n in left)) == tuple(rows[n] for n in right):
                alike[narrow] += [pick(total, len(rows), left), pick(total, len(rows), right)]
                break
        else:
            folded.append((rows, total))
    return sorted(folded, key=lambda partial: partial[0])


def _in_row_order(totals: list[Partial]) -> bool:
    rows = [row for lanes, _ in totals for row in lanes]
    return rows == list(range(len(rows)))


def _store_each_row(spec: Spec, unit: Unit, totals: list[Partial], out: Output) -> None:
    results = []
    for n in range(len(unit.rows)):
        lanes = [
            pick(total, len(rows), [at]) for rows, total in totals for at, row in enumerate(rows) if row == n
        ]
        results.append(Register(spec.dtype, 1, tree(spec.op.combine, lanes)))
    if unit.resumes is not None:
        with when(unit.resumes):
            for row, result in zip(unit.rows, results, strict=True):
                result.set(spec.op.combine(out.real.load(row), result.value))
    for row, result in reversed(list(zip(unit.rows, results, strict=True))):
        for target in out.row(row):
            target.store(result.value)
