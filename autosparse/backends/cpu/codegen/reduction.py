"""The outer loops of a reduction: bands of features, panels of columns, and row blocks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import cast

from autosparse.backends.codegen.ir import Array, Expr, branch, let, loop
from autosparse.backends.cpu.codegen import over_entries, over_features, transposed
from autosparse.backends.cpu.codegen.accumulators import SPARE, Accumulators, NanCheck, combine
from autosparse.backends.cpu.codegen.builder import CpuBuilder
from autosparse.backends.cpu.codegen.values import value_readers
from autosparse.backends.cpu.codegen.views import Views, covering_pieces, rolled_loop
from autosparse.backends.cpu.plan import PANEL_COLUMNS, CpuSpec
from autosparse.ops.formulas import Reduction
from autosparse.ops.iteration import INNER, RESULT


def emit(builder: CpuBuilder) -> Expr:
    """Emit a reduction's task, and return its result: 1 if padding may have made a NaN."""
    spec = builder.spec
    nan_check = NanCheck(spec.accumulator, active=spec.format.pads and spec.has_zero)
    if spec.vector_operand and not spec.format.by_columns:
        for values in value_readers(builder):
            _reduce_chunk(builder, partial(over_entries.multiply_row_block, values), nan_check)
    elif spec.coding:
        for values in value_readers(builder):
            _reduce_chunk(builder, partial(over_features.reduce_row_block, values=values), nan_check)
    else:
        _reduce_chunk(builder, over_features.reduce_row_block, nan_check)
    return nan_check.result()


def _reduce_chunk(builder: CpuBuilder, reduce_row_block: Callable[..., None], nan_check: NanCheck) -> None:
    spec = builder.spec
    for views in [transposed.staged_views(builder)] if spec.transposed else _bands(builder):
        if not spec.format.whole_rows:
            for row, accumulators in _each_row(builder, views):
                accumulators.store([row])
        for section, resumes in builder.sections():
            panel = _panel(builder, views, section)
            for row_block in builder.row_blocks(section, resumes):
                reduce_row_block(builder, row_block, panel, nan_check)
        if spec.transposed:
            transposed.write_result(builder, views)
        elif spec.formula.finishes and not builder.finishes_at_once:
            for row, accumulators in _each_row(builder, views):
                accumulators.load([row])
                accumulators.store([row], finish=True)


def merge_spare_rows(spec: CpuSpec) -> None:
    """Add the later pieces of rows that were cut among threads to their first."""
    owners = Array.argument("owners", "int32")
    spare, out = (Array.argument(name, spec.accumulator) for name in ("spare", "out"))
    formula, width = cast(Reduction, spec.formula), spec.iteration.size
    for piece in loop(owners.shape[0]):
        source, target = spare + piece * width, out + let(owners[piece] * width)
        for feature in loop(width):
            target.store(
                combine(formula, spec.accumulator, 1, target.load(feature), source.load(feature)), feature
            )


def _bands(builder: CpuBuilder) -> Iterator[Views]:
    """Yield the views of the task's features. A last band that is shorter gets code of its own."""
    band, width = builder.spec.band, builder.spec.iteration.size
    for views in builder.views():
        if builder.spec.spare_rows:
            views = views.having(SPARE, replace(views[RESULT], array=builder.own["spare"]))
        if not band:
            yield views
            continue
        for is_whole in branch(builder.first_feature + band <= width) if width % band else [True]:
            extents = (*views.extents[:INNER], band if is_whole else width % band)
            yield replace(views.along(INNER, builder.first_feature), extents=extents)


def _each_row(builder: CpuBuilder, views: Views) -> Iterator[tuple[Expr, Accumulators]]:
    spec = builder.spec
    for row in builder.chunk_rows():
        for pieces in views.tiles(spec.tile, spec.lanes, spec.components):
            yield row, Accumulators(builder, pieces, 1)


def _panel(builder: CpuBuilder, views: Views, section: Array) -> Views:
    """Return the views as a section reads them, after packing its panel if the schedule says so."""
    spec = builder.spec
    if spec.transposed:
        transposed.pack(builder, section)
        return views
    views = builder.from_panel(views, section)
    if not spec.pack:
        return views
    name, features, lanes = spec.operands[0].name, views.extents[INNER], spec.lanes
    packed = replace(views[name], array=builder.own["packed"], line_stride=spec.packed_stride)
    for column in rolled_loop(builder.own["sizes"][PANEL_COLUMNS]):
        source, target = views[name].line(column), packed.line(column)
        for n in loop(features // lanes):
            target.store(source.load(n * lanes, lanes), n * lanes, lanes)
        for start, length in covering_pieces(features, lanes)[features // lanes :]:
            target.store(source.load(start, length), start, length)
    return views.having(name, packed)
