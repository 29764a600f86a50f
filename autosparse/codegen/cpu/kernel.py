"""The outer loops of a CPU kernel, which join an operator to a format under a schedule.

A kernel is a serial function, `task(task, thread, *layout, values, *scratch, dense, out)`, that the
pool calls once for each chunk of rows and band of features. It returns 1 if padding may have spoilt
the result (see `NanWatch`).
"""

from __future__ import annotations

from collections.abc import Iterator
from importlib.resources import files
from typing import Any

from autosparse.codegen.compiler import IRBuilder, T
from autosparse.codegen.cpu import over_entries, over_features
from autosparse.codegen.cpu.unit import NanWatch, Output, Run, Unit, rolled_loop
from autosparse.codegen.ir import Array, Expr, branch, let, loop
from autosparse.formats import layout
from autosparse.schedule.plan import Spec


def generate(spec: Spec) -> dict[str, Any]:
    """The kernel's TVM functions, by name."""
    bodies = {"task": lambda: _Task(spec).emit()}
    if spec.spare_rows:
        bodies["merge"] = lambda: _merge_spare_rows(spec)
    functions = {}
    for name, emit in bodies.items():
        with IRBuilder() as builder, T.prim_func():
            T.func_name(name)
            T.func_attr({"tirx.noalias": True})
            emit()
        functions[name] = builder.get()
    return functions


class _Task:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.task, self.thread = T.arg("task", T.int64()), T.arg("thread", T.int64())
        self.chunks = Array.argument("chunks", "int64")
        self.sections = Array.argument("sections", "int64")
        self.rows = Array.argument("rows", "int32")
        self.pointers = Array.argument("pointers", "int32")
        self.indices = Array.argument("indices", spec.index_dtype)
        self.values = Array.argument("values", spec.dtype)
        packed = Array.argument("packed", spec.dtype, None, spec.packed_stride) if spec.pack else None
        spare = Array.argument("spare", spec.dtype, spec.width) if spec.spare_rows else None
        dense, out = (Array.argument(name, spec.dtype, *spec.feature_shape) for name in ("dense", "out"))
        self.packed, self.spare = packed and packed.flat(), spare and spare.flat()
        self.dense, self.out = dense.flat(), out.flat()

    def emit(self) -> None:
        spec = self.spec
        watch = NanWatch(spec.dtype, active=spec.format.pads)
        chunk_count = self.chunks.size - 1
        chunk, first_feature = let(self.task % chunk_count), let(self.task // chunk_count * spec.band)
        if spec.band == spec.width:
            first_feature = 0
        out = Output(self.out + first_feature, self.spare and self.spare + first_feature, spec.width)
        with _intrinsics():
            for features in self._band_length(first_feature):
                for section, resumes in self._sections(chunk):
                    dense, stride = self._panel(section, first_feature, features)
                    for unit in self._units(section, resumes):
                        if spec.width == 1:
                            over_entries.multiply_unit(spec, unit, dense, out, watch)
                        else:
                            over_features.multiply_unit(spec, unit, dense, stride, out, features, watch)
        T.Return(watch.result())

    def _band_length(self, first_feature: Expr) -> Iterator[int]:
        """The last band may be shorter than the others, and then gets code of its own."""
        band, width = self.spec.band, self.spec.width
        if width % band == 0:
            yield band
            return
        for is_whole in branch(first_feature + band <= width):
            yield band if is_whole else width % band

    def _sections(self, chunk: Expr) -> Iterator[tuple[Array, Expr | None]]:
        fields = layout.STREAMS + len(layout.BASES) * len(self.spec.format.steps)
        first = let(self.chunks[chunk])
        for n in loop(self.chunks[chunk + 1] - first):
            yield self.sections + let((first + n) * fields), n > 0 if self.spec.panels else None

    def _panel(self, section: Array, first_feature: Expr, features: int) -> tuple[Array, int]:
        """The part of the dense operand that a section reads, and the stride of its rows."""
        spec = self.spec
        first_column = section[layout.FIRST_COLUMN] if spec.panels else T.int64(0)
        panel = self.dense + let(first_column * spec.width + first_feature)
        if self.packed is None:
            return panel, spec.width
        columns, stride = self.packed.shape[1], spec.packed_stride
        copy = self.packed + let(self.thread * columns * stride)
        whole_vectors = features // spec.lanes
        for column in rolled_loop(columns):
            source, target = panel + column * spec.width, copy + column * stride
            for n in loop(whole_vectors):
                target.store(source.load(n * spec.lanes, spec.lanes), n * spec.lanes, spec.lanes)
            for start, lanes in over_features.covering_pieces(features, spec.lanes)[whole_vectors:]:
                target.store(source.load(start, lanes), start, lanes)
        return copy, stride

    def _units(self, section: Array, resumes: Expr | None) -> Iterator[Unit]:
        spec, height = self.spec, self.spec.format.height
        first_row = let(section[layout.FIRST_ROW])
        streams = []
        for n, step in enumerate(spec.format.steps):
            bases = section + (layout.STREAMS + n * len(layout.BASES))
            pointers = self.pointers + let(bases[layout.POINTER_BASE])
            indices = self.indices + let(bases[layout.INDEX_BASE])
            streams.append((step, pointers, indices, self.values + let(bases[layout.VALUE_BASE])))
        for unit in loop(section[layout.UNITS]):
            runs = []
            for step, pointers, indices, values in streams:
                first = let(pointers[unit])
                runs.append(Run(step, first, let(pointers[unit + 1] - first), indices, values))
            row = first_row + unit * height
            if spec.maps_rows:
                rows = [self.rows[row + n] for n in range(height)]
            else:
                rows = [row, *(T.min(row + n, self.out.shape[0] - 1) for n in range(1, height))]
            yield Unit(runs, rows, resumes)


def _merge_spare_rows(spec: Spec) -> None:
    """Add the later pieces of rows that were cut among threads to their first."""
    owners = Array.argument("owners", "int32")
    spare = Array.argument("spare", spec.dtype, spec.width)
    out = Array.argument("out", spec.dtype, *spec.feature_shape)
    spare, out = spare.flat(), out.flat()
    for piece in loop(owners.size):
        source, target = spare + piece * spec.width, out + let(owners[piece] * spec.width)
        for feature in loop(spec.width):
            target.store(spec.op.combine(target.load(feature), source.load(feature)), feature)


def _intrinsics() -> Any:
    return T.attr(0, "pragma_import_llvm", files(__package__).joinpath("intrinsics.ll").read_text())
