"""The kernel for a layer's spec."""

from __future__ import annotations

from importlib.resources import files
from typing import Any

from autosparse.backends.codegen.compiler import T, function
from autosparse.backends.codegen.ir import constant, let
from autosparse.backends.cpu import codegen
from autosparse.backends.cpu.codegen.views import rolled_loop
from autosparse.backends.cpu.layers.codegen import finishing, instructions, packing, products
from autosparse.backends.cpu.layers.codegen.builder import LayerBuilder
from autosparse.backends.cpu.layers.spec import MAX_HEIGHT, LayerSpec


def generate(spec: LayerSpec) -> dict[str, Any]:
    """Return the kernel's TVM functions by name."""
    source = files(codegen).joinpath("intrinsics.ll").read_text() + instructions.llvm_source(spec)

    def body() -> None:
        builder = LayerBuilder(spec)
        with T.attr(0, "pragma_import_llvm", source):
            _emit(builder)
            T.Return(T.int64(0))

    return {"task": function("task", body)}


def _emit(builder: LayerBuilder) -> None:
    spec, sizes, is_linear = builder.spec, builder.sizes, builder.spec.source == "rows"
    if spec.looks_up:
        for token in rolled_loop(builder.tokens):
            packing.pack_line(builder, token, builder.scratch["lines"] + token * sizes.line_words(spec))
        multiply, write, sums = (
            products.multiply_by_lookup,
            finishing.write_lines,
            builder.tokens * MAX_HEIGHT,
        )
    else:
        words = packing.pack_rows(builder) if is_linear else packing.pack_image(builder)
        if spec.per_word > 1 and not spec.blocks:
            products.separate_columns(builder, words)
        multiply, sums = products.multiply_band, sizes.height * spec.band
        write = finishing.write_transposed if is_linear else finishing.write_image

    for chunk in builder.chunks():
        for first, _ in builder.vectors(sums, spec.lanes, False):
            builder.scratch["sums"].store(constant(0, "int32", spec.lanes), first, spec.lanes)
        for panel in rolled_loop(sizes.panels):
            multiply(builder, let(chunk * sizes.panels + panel), panel)
        first_row = let(chunk * sizes.height)
        write(builder, first_row, let(T.min(sizes.rows - first_row, sizes.height)))
