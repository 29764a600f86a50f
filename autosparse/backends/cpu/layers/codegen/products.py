"""The two ways to multiply a tile: with tokens in a vector's lanes, or with rows there."""

from __future__ import annotations

from collections.abc import Sequence

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import Array, Expr, Register, constant, let, splat, when
from autosparse.backends.cpu.codegen.builder import prefetch
from autosparse.backends.cpu.codegen.views import rolled_loop
from autosparse.backends.cpu.layers.codegen.builder import LayerBuilder
from autosparse.backends.cpu.layers.codegen.instructions import bits_as, dot, look_up
from autosparse.backends.cpu.layers.layout import SLICE, WORD
from autosparse.backends.cpu.layers.spec import MAX_HEIGHT, LayerSpec

_BLOCK_BYTES = 16  # an unpack instruction works within each block of this size


def multiply_band(builder: LayerBuilder, tile: Expr, panel: Expr) -> None:
    """Add a tile's products to `sums`, which has the band's tokens for each row."""
    spec, lanes, height = builder.spec, builder.spec.lanes, builder.sizes.height
    columns = builder.scratch["packed"] + let(panel * (spec.panel // spec.per_word * spec.band))
    for group in rolled_loop(let(height // spec.group_rows)):
        place = let(tile * height + group * spec.group_rows)
        steps, first = (
            let(builder.lengths[place]),
            let(builder.starts[place // SLICE] * SLICE + place % SLICE),
        )
        with when(steps > 0):
            rows = [
                builder.scratch["sums"] + let(builder.rows[place + n] * spec.band)
                for n in range(spec.group_rows)
            ]
            totals = [[_total(spec, row + at) for at in range(0, spec.band, lanes)] for row in rows]
            for step in rolled_loop(steps):
                _prefetch_weights(builder, first + step * SLICE)
                for n, registers in enumerate(totals):
                    word = first + step * SLICE + n
                    weights = let(splat(builder.values.load(word), lanes))
                    for total, operand in zip(registers, _operands(builder, columns, word), strict=True):
                        total.set(dot(spec, total.value, operand, weights))
            for row, registers in zip(rows, totals, strict=True):
                for n, total in enumerate(registers):
                    row.store(bits_as("int32", lanes, total.value), n * lanes, lanes)


def _prefetch_weights(builder: LayerBuilder, word: Expr) -> None:
    if builder.spec.prefetch:
        ahead = word + builder.spec.prefetch * SLICE
        prefetch(builder.values + ahead)
        prefetch(builder.offsets + ahead * builder.spec.offsets_per_word)


def _total(spec: LayerSpec, start: Array) -> Register:
    return Register(
        spec.accumulator, spec.lanes, bits_as(spec.accumulator, spec.lanes, start.load(0, spec.lanes))
    )


def _operands(builder: LayerBuilder, columns: Array, word: Expr) -> list[Expr]:
    """Return, for each token of the band, the word of its elements that a word of weights multiplies."""
    spec, lanes = builder.spec, builder.spec.lanes
    count = spec.offsets_per_word
    lines = [columns + let(builder.offsets[word * count + n] * (spec.band // count)) for n in range(count)]
    loaded = ([line.load(at, lanes) for line in lines] for at in range(0, spec.band // count, lanes))
    return [vector for vectors in loaded for vector in _interleaved(vectors, lanes)]


def separate_columns(builder: LayerBuilder, words: Expr) -> None:
    """Rearrange `packed` so that each column's tokens lie together, as `_interleaved` takes them."""
    spec, lanes, count = builder.spec, builder.spec.lanes, builder.spec.per_word
    for word in rolled_loop(words):
        line = builder.scratch["packed"] + word * spec.band
        vectors = [let(line.load(at, lanes)) for at in range(0, spec.band, lanes)]
        for group in range(len(vectors) // count):
            for n, column in enumerate(_separated(vectors[group * count : (group + 1) * count], lanes)):
                line.store(column, n * spec.band // count + group * lanes, lanes)


def _interleaved(columns: list[Expr], lanes: int) -> list[Expr]:
    """Turn vectors that each hold one column into vectors whose words hold an element of every column."""
    if len(columns) == 1:
        return columns
    if len(columns) == 2:
        return _unpacked(columns, lanes, 2)
    lefts, rights = _unpacked(columns[:2], lanes, 1), _unpacked(columns[2:], lanes, 1)
    return [words for pair in zip(lefts, rights, strict=True) for words in _unpacked(pair, lanes, 2)]


def _separated(words: list[Expr], lanes: int) -> list[Expr]:
    """Return the inverse of `_interleaved`."""
    if len(words) == 2:
        return _unpacked(words, lanes, 2, inverse=True)
    lows, highs = (_unpacked(pair, lanes, 2, inverse=True) for pair in (words[:2], words[2:]))
    return [
        column for pair in zip(lows, highs, strict=True) for column in _unpacked(pair, lanes, 1, inverse=True)
    ]


def _unpacked(pair: Sequence[Expr], lanes: int, itemsize: int, inverse: bool = False) -> list[Expr]:
    """Alternate the elements of two vectors of words, as the low and the high unpack instructions do."""
    count, block = lanes * WORD // itemsize, _BLOCK_BYTES // itemsize
    order = [
        side + start + half + n
        for half in (0, block // 2)
        for start in range(0, count, block)
        for n in range(block // 2)
        for side in (0, count)
    ]
    if inverse:
        order = [order.index(n) for n in range(2 * count)]
    pair = [let(bits_as(f"int{8 * itemsize}", count, vector)) for vector in pair]
    return [let(bits_as("int32", lanes, T.Shuffle(pair, order[at : at + count]))) for at in (0, count)]


def multiply_by_lookup(builder: LayerBuilder, tile: Expr, panel: Expr) -> None:
    """Add a tile's products to `sums`, which has the chunk's rows for each token.

    A token's part of the panel stays in registers, from which permutes pick what each step needs.
    """
    spec, sizes, by_place = builder.spec, builder.sizes, builder.scratch["turned"]
    slices, count = let(sizes.height // SLICE), spec.offsets_per_word
    for token in rolled_loop(builder.tokens):
        table = builder.scratch["lines"] + let(
            token * sizes.line_words(spec) + panel * (spec.panel // spec.per_word)
        )
        vectors = [let(table.load(at, SLICE)) for at in range(0, spec.panel // spec.per_word, SLICE)]
        for n in rolled_loop(slices):
            first = let(builder.starts[tile * slices + n])
            total = Register(spec.accumulator, SLICE, constant(0, spec.accumulator, SLICE))
            for step in rolled_loop(let(builder.starts[tile * slices + n + 1] - first)):
                word = let((first + step) * SLICE)
                _prefetch_weights(builder, word)
                operand = look_up(vectors, WORD // count, builder.offsets + word * count)
                total.set(dot(spec, total.value, operand, builder.values.load(word, SLICE)))
            by_place.store(bits_as("int32", SLICE, total.value), n * SLICE, SLICE)
        vectors = [let(by_place.load(at, SLICE)) for at in range(0, MAX_HEIGHT, SLICE)]
        for n in rolled_loop(slices):
            sums = builder.scratch["sums"] + token * MAX_HEIGHT + n * SLICE
            part = look_up(vectors, WORD, builder.places + (tile * slices + n) * SLICE)
            total = _total(spec, sums).value + bits_as(spec.accumulator, SLICE, part)
            sums.store(bits_as("int32", SLICE, total), 0, SLICE)
