"""A layer kernel's arguments, and the share of the work that one task has."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import Array, Expr, branch, i64, let, splat
from autosparse.backends.cpu.codegen.views import rolled_loop
from autosparse.backends.cpu.layers.codegen.instructions import lane_numbers
from autosparse.backends.cpu.layers.spec import LayerSpec, Sizes, Window


class LayerBuilder:
    """A task packs one band of tokens, and multiplies it by its part of the chunks."""

    def __init__(self, spec: LayerSpec) -> None:
        self.spec, call = spec, spec.call
        task, thread = T.arg("task", T.int64()), T.arg("thread", T.int64())
        numbers = Array.argument("sizes", "int64")
        self.starts = Array.argument("starts", "int32")
        self.rows = Array.argument("rows", "uint8")
        self.places = Array.argument("places", "uint8")
        self.lengths = Array.argument("lengths", "uint16")
        self.offsets = Array.argument("offsets", "uint8")
        self.values = Array.argument("values", "int32")
        if spec.precision == "int8":
            self.row_scales = Array.argument("row_scales", "float32")
            self.corrections = Array.argument("corrections", "float32")  # the bits of int32s
        self.bias = Array.argument("bias", call.bias) if call.bias else None
        self.operand = Array.argument("operand", call.operand)
        self.result = Array.argument("result", call.result)
        scratch = Array.argument("scratch", "int32")

        fields = (let(numbers[n]) for n in range(len(Sizes._fields) + 2 * len(Window._fields)))
        self.sizes = sizes = _taken(Sizes, fields)
        self._part, band = let(task % sizes.parts), let(task // sizes.parts)
        if spec.source != "rows":
            self.down, self.across = _taken(Window, fields), _taken(Window, fields)
            bands = let((sizes.end_token + spec.band - 1) // spec.band)
            image, band = let(band // bands), let(band % bands)
            self.operand += let(image * sizes.channels * self.down.size * self.across.size)
            self.result += let(image * sizes.rows * sizes.end_token)
        self.first_token = let(sizes.first_token + band * spec.band)
        self.tokens = let(T.min(sizes.end_token - self.first_token, i64(spec.band)))

        lengths, self.scratch = sizes.scratch_words(spec), dict[str, Array]()
        start = thread * sum(lengths.values())
        for name, length in lengths.items():
            self.scratch[name], start = scratch + let(start), start + length

    def chunks(self) -> Iterator[Expr]:
        """Loop over the task's chunks."""
        chunks, parts = self.sizes.chunks, self.sizes.parts
        first = let(chunks * self._part // parts)
        for n in rolled_loop(let(chunks * (self._part + 1) // parts - first)):
            yield let(first + n)

    def vectors(self, count: Expr, lanes: int, is_ragged: bool) -> Iterator[tuple[Expr, Expr]]:
        """Loop over vectors that cover so many elements. Yield the first of each, and its mask."""
        for n in rolled_loop(let((count + lanes - 1) // lanes)):
            first = let(n * lanes)
            for is_whole in branch(first + lanes <= count) if is_ragged else [True]:
                yield first, is_whole or lane_numbers(lanes) < splat(T.cast(count - first, "int32"), lanes)


def _taken(record: Any, fields: Iterator[Expr]) -> Any:
    return record(*(next(fields) for _ in record._fields))
