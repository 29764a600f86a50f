"""Rounding a band of the operand to the kernel's precision, and laying it out for the products.

Each token gets a scale, by which its results are multiplied. For int8 that undoes the quantisation, and
otherwise it is 1. It is NaN for a token that is not finite, so padding never shows in its results.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial, reduce
from operator import or_

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import (
    Array,
    Expr,
    Register,
    constant,
    i64,
    let,
    pick,
    rounded,
    splat,
    transposed,
    vector_type,
)
from autosparse.backends.cpu.codegen.builder import prefetch
from autosparse.backends.cpu.codegen.views import rolled_loop
from autosparse.backends.cpu.layers.codegen.builder import LayerBuilder
from autosparse.backends.cpu.layers.codegen.instructions import bits_as, lane_numbers, load_where
from autosparse.backends.cpu.layers.spec import INT8_LIMIT, LEAST_PEAK, LayerSpec, zero_point

_TOKENS_AHEAD = 2
_INFINITY_BITS = 0x7F800000
_ROUNDER = 1.5 * 2**23  # added to a small float, it leaves the nearest integer in the low bits


class _Rounding:
    """Finds the largest magnitude in each lane, and rounds floats by it."""

    def __init__(self, spec: LayerSpec, lanes: int) -> None:
        self._spec, self._lanes = spec, lanes
        self._peak = Register("int32", lanes, constant(0, "int32", lanes))  # as bits, in which NaN is largest
        self._factor = Register("float32", lanes)

    def observe(self, floats: Expr) -> None:
        magnitude = bits_as("int32", self._lanes, floats) & constant(2**31 - 1, "int32", self._lanes)
        self._peak.set(T.max(self._peak.value, magnitude))

    def merge_lanes(self) -> None:
        lanes = self._lanes
        for bit in range(lanes.bit_length() - 1):
            other = pick(self._peak.value, lanes, [lane ^ 1 << bit for lane in range(lanes)])
            self._peak.set(T.max(self._peak.value, other))

    def scale(self) -> Expr:
        """Return the bits of the scale for what has been observed, and prepare to round by it."""
        c = partial(constant, dtype="float32", lanes=self._lanes)
        scale = c(1)
        if self._spec.precision == "int8":
            peak = let(T.max(bits_as("float32", self._lanes, self._peak.value), c(LEAST_PEAK)))
            self._factor.set(c(INT8_LIMIT) / peak)
            scale = peak * c(1 / INT8_LIMIT)
        is_finite = self._peak.value < constant(_INFINITY_BITS, "int32", self._lanes)
        return bits_as("int32", self._lanes, T.Select(is_finite, scale, c(math.nan)))

    def narrow(self, floats: Expr) -> Expr:
        """Return the bits of the floats in the kernel's precision. For int8 the scale must be known."""
        lanes = self._lanes
        if self._spec.precision == "int8":
            shifted = floats * self._factor.value + constant(
                _ROUNDER + zero_point(self._spec.device), "float32", lanes
            )
            return T.cast(bits_as("uint32", lanes, shifted), vector_type("uint8", lanes))
        self.observe(floats := let(floats))
        if self._spec.precision == "bfloat16":
            return rounded(floats, "bfloat16", lanes)
        return bits_as("uint32", lanes, floats)


def pack_line(builder: LayerBuilder, token: Expr, line: Array) -> None:
    """Round one token of the band into a line of words. A token past the band's end repeats the last."""
    spec, columns, lanes = builder.spec, builder.sizes.channels, builder.spec.device.vector_bits // 32
    source = builder.operand + let((builder.first_token + T.min(i64(token), builder.tokens - 1)) * columns)
    rounding, words = _Rounding(spec, lanes), lanes // spec.per_word

    def store_scale() -> None:
        rounding.merge_lanes()
        builder.scratch["scales"].store(pick(rounding.scale(), lanes, [0]), token)

    if spec.precision == "int8":
        for first, mask in builder.vectors(columns, lanes, spec.is_ragged):
            rounding.observe(load_where(source + first, lanes, mask))
        store_scale()
    for first, mask in builder.vectors(columns, lanes, spec.is_ragged):
        if spec.prefetch:
            prefetch(source + _TOKENS_AHEAD * columns + first)
        narrow = rounding.narrow(load_where(source + first, lanes, mask))
        line.store(bits_as("int32", words, narrow), first // spec.per_word, words)
    if spec.precision != "int8":
        store_scale()


def pack_rows(builder: LayerBuilder) -> Expr:
    """Write the band's words to `packed`, with tokens in the lanes. Return how many words each token has."""
    spec, lanes = builder.spec, builder.spec.lanes
    lines, packed = builder.scratch["lines"], builder.scratch["packed"]
    stride = let(builder.sizes.line_words(spec))
    words = let((builder.sizes.channels + spec.per_word - 1) // spec.per_word)
    for first_token, _ in builder.vectors(builder.tokens, lanes, False):
        for n in rolled_loop(i64(lanes)):
            pack_line(builder, first_token + n, lines + n * stride)
        for word, _ in builder.vectors(words, lanes, False):
            for n, vector in enumerate(
                transposed([lines.load(n * stride + word, lanes) for n in range(lanes)])
            ):
                packed.store(vector, (word + n) * spec.band + first_token, lanes)
    return words


def pack_image(builder: LayerBuilder) -> Expr:
    """Do as `pack_rows` does, for the patches under a band of a convolution's output pixels."""
    spec, lanes, bits = builder.spec, builder.spec.lanes, 32 // builder.spec.per_word
    roundings = [_Rounding(spec, lanes) for _ in range(spec.band // lanes)]
    words = let((builder.sizes.channels + spec.per_word - 1) // spec.per_word)

    def store_scales() -> None:
        for n, rounding in enumerate(roundings):
            builder.scratch["scales"].store(rounding.scale(), n * lanes, lanes)

    if spec.precision == "int8":
        for _, loads in _taps(builder):
            for channel in rolled_loop(builder.sizes.channels):
                for n, rounding in enumerate(roundings):
                    rounding.observe(loads[n](channel))
        store_scales()
    for tap, loads in _taps(builder):
        for word in rolled_loop(words):
            last = builder.sizes.channels - 1  # it also fills a last word, where the weights are zero
            channels = [let(T.min(word * spec.per_word + at, last)) for at in range(spec.per_word)]
            for n, rounding in enumerate(roundings):
                parts = [
                    T.cast(rounding.narrow(loads[n](channel)), vector_type("int32", lanes))
                    << constant(at * bits, "int32", lanes)
                    for at, channel in enumerate(channels)
                ]
                at = (tap * words + word) * spec.band + n * lanes
                builder.scratch["packed"].store(reduce(or_, parts), at, lanes)
    if spec.precision != "int8":
        store_scales()
    return let(words * builder.down.taps * builder.across.taps)


def _taps(builder: LayerBuilder) -> Iterator[tuple[Expr, list[Callable[[Expr], Expr]]]]:
    """Loop over the filter's taps. Yield each with the functions that load a channel's vectors."""
    spec, lanes, down, across = builder.spec, builder.spec.lanes, builder.down, builder.across

    def every(number: Expr) -> Expr:
        return splat(T.cast(i64(number), "int32"), lanes)

    def load(shift: Expr, mask: Expr, indices: Expr, channel: Expr) -> Expr:
        return load_where(builder.operand + channel * (down.size * across.size) + shift, lanes, mask, indices)

    corners = []
    for first in range(0, spec.band, lanes):
        pixels = let(every(builder.first_token + first) + lane_numbers(lanes))
        y = let(T.truncdiv(pixels, every(across.outputs)))
        x = pixels - y * every(across.outputs)
        corners.append((let(y * every(down.stride)), let(x * every(across.stride))))
    for tap in rolled_loop(let(down.taps * across.taps)):
        dy = let(tap // across.taps * down.dilation - down.padding)
        dx = let(tap % across.taps * across.dilation - across.padding)
        loads: list[Callable[[Expr], Expr]] = []
        for n, (top, left) in enumerate(corners):
            y, x = let(top + every(dy)), let(left + every(dx))
            is_inside = T.And(
                T.And(y >= every(0), y < every(down.size)), T.And(x >= every(0), x < every(across.size))
            )
            if spec.source == "gathered":
                loads.append(partial(load, 0, is_inside, y * every(across.size) + x))
            else:
                loads.append(
                    partial(load, builder.first_token + n * lanes + dy * across.size + dx, is_inside, None)
                )
        yield tap, loads
