"""Writing a chunk's sums to the result, with their scales, the bias and the activation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import Array, Expr, i64, let, splat, transposed
from autosparse.backends.cpu.codegen.arithmetic import Arithmetic
from autosparse.backends.cpu.codegen.builder import prefetch
from autosparse.backends.cpu.codegen.views import rolled_loop
from autosparse.backends.cpu.layers.codegen.builder import LayerBuilder
from autosparse.backends.cpu.layers.codegen.instructions import bits_as, load_where, store_where
from autosparse.backends.cpu.layers.spec import MAX_HEIGHT

_TOKENS_AHEAD = 4

# Abramowitz and Stegun's formula 7.1.26, which gives erfc to 1.5e-7.
_ERFC_RATE, _ERFC_SERIES = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def write_lines(builder: LayerBuilder, first_row: Expr, rows: Expr) -> None:
    """Write sums that have the chunk's rows for each token."""
    for token in rolled_loop(builder.tokens):
        _write_token(builder, token, first_row, rows, builder.scratch["sums"] + token * MAX_HEIGHT)


def write_transposed(builder: LayerBuilder, first_row: Expr, rows: Expr) -> None:
    """Write sums that have the band's tokens for each row, to a result that has the rows for each token."""
    spec, lanes, sums, lines = (
        builder.spec,
        builder.spec.lanes,
        builder.scratch["sums"],
        builder.scratch["turned"],
    )
    for first_token, _ in builder.vectors(builder.tokens, lanes, False):
        for row, _ in builder.vectors(rows, lanes, False):
            square = transposed([sums.load((row + n) * spec.band + first_token, lanes) for n in range(lanes)])
            for n, vector in enumerate(square):
                lines.store(vector, n * MAX_HEIGHT + row, lanes)
        for n in rolled_loop(let(T.min(builder.tokens - first_token, i64(lanes)))):
            _write_token(builder, first_token + n, first_row, rows, lines + n * MAX_HEIGHT)


def _write_token(builder: LayerBuilder, token: Expr, first_row: Expr, rows: Expr, sums: Array) -> None:
    lanes = builder.spec.device.vector_bits // 32
    scale = let(splat(builder.scratch["scales"].load(token), lanes))
    target = builder.result + let((builder.first_token + token) * builder.sizes.rows + first_row)
    for row, mask in builder.vectors(rows, lanes, builder.spec.is_ragged):
        if builder.spec.prefetch:
            prefetch(target + _TOKENS_AHEAD * builder.sizes.rows + row)
        of_rows = partial(_load_rows, first_row + row, lanes, mask)
        store_where(
            target + row, lanes, mask, _finished(builder, lanes, sums.load(row, lanes), scale, of_rows)
        )


def write_image(builder: LayerBuilder, first_row: Expr, rows: Expr) -> None:
    """Write sums that have the band's pixels for each channel, as the result does."""
    spec, lanes = builder.spec, builder.spec.lanes
    for row in rolled_loop(rows):
        target = builder.result + let((first_row + row) * builder.sizes.end_token + builder.first_token)
        of_rows = partial(_load_row, first_row + row, lanes)
        for pixel, mask in builder.vectors(builder.tokens, lanes, True):
            sums = builder.scratch["sums"].load(row * spec.band + pixel, lanes)
            scales = builder.scratch["scales"].load(pixel, lanes)
            store_where(target + pixel, lanes, mask, _finished(builder, lanes, sums, scales, of_rows))


def _load_rows(first: Expr, lanes: int, mask: Expr, array: Array) -> Expr:
    return load_where(array + first, lanes, mask)


def _load_row(row: Expr, lanes: int, array: Array) -> Expr:
    return splat(array.load(row), lanes)


def _finished(
    builder: LayerBuilder, lanes: int, sums: Expr, scales: Expr, of_rows: Callable[[Array], Expr]
) -> Expr:
    """Return the results for some words of sums and of their tokens' scales."""
    spec = builder.spec
    if spec.precision == "int8":
        exact = sums + bits_as("int32", lanes, of_rows(builder.corrections))
        value = T.cast(exact, f"float32x{lanes}") * of_rows(builder.row_scales)
    else:
        value = bits_as("float32", lanes, sums)
    value = value * bits_as("float32", lanes, scales)
    if builder.bias:
        value = value + of_rows(builder.bias)
    if spec.call.activation:
        value = _ACTIVATIONS[spec.call.activation](Arithmetic("float32", lanes), let(value))
    return value


def _relu(arithmetic: Arithmetic, x: Expr) -> Expr:
    return T.Select(x < arithmetic.constant(0), arithmetic.constant(0), x)


def _times_sigmoid(arithmetic: Arithmetic, x: Expr, gate: Expr) -> Expr:
    return x / (arithmetic.constant(1) + arithmetic.exp(gate * arithmetic.constant(-1)))


def _gelu(arithmetic: Arithmetic, x: Expr) -> Expr:
    c = arithmetic.constant
    t = let(c(1) / (c(1) + T.abs(x) * c(_ERFC_RATE / math.sqrt(2))))
    tail = let(_polynomial(arithmetic, _ERFC_SERIES, t) * t * c(0.5) * arithmetic.exp(x * x * c(-0.5)))
    return x * T.Select(x < c(0), tail, c(1) - tail)


def _gelu_tanh(arithmetic: Arithmetic, x: Expr) -> Expr:
    slope = 2 * math.sqrt(2 / math.pi)
    return _times_sigmoid(arithmetic, x, x * _polynomial(arithmetic, (0.044715 * slope, slope), x * x))


def _polynomial(arithmetic: Arithmetic, coefficients: Sequence[float], x: Expr) -> Expr:
    total = arithmetic.constant(coefficients[0])
    for coefficient in coefficients[1:]:
        total = total * x + arithmetic.constant(coefficient)
    return total


_ACTIVATIONS: dict[str, Callable[[Arithmetic, Expr], Expr]] = {
    "relu": _relu,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": lambda arithmetic, x: _times_sigmoid(arithmetic, x, x),
}
