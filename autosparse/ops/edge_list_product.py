"""A pass that multiplies by a matrix whose entries come in any order. Only accelerated layers call it."""

from typing import Any

from autosparse.ops.structural import PassBuilder

_LANES = 16


def add_rows(k: PassBuilder, count: Any, rows: Any, cols: Any, width: Any, *arrays: Any) -> Any:
    """Add each edge's weighted source row to its target's. Return 1 if an edge names no node."""
    target, source, weights, sources, result = arrays
    is_invalid, vectors = k.variable(0), k.let(width // _LANES)
    for edge in k.range(0, count):
        row, column = k.let(target[edge]), k.let(source[edge])
        room = k.minimum(rows - 1 - k.maximum(row, 0), cols - 1 - k.maximum(column, 0))
        margin = k.let(k.minimum(k.minimum(row, column), room))
        with k.when(margin < 0):
            is_invalid.set(1)
        with k.when(margin >= 0):
            for first, stop, lanes in ((0, vectors, _LANES), (vectors * _LANES, width, 1)):
                for step in k.range(first, stop):
                    message = sources.load(column * width + step * lanes, lanes)
                    if weights is not None:
                        message = message * weights.load(edge)
                    place = k.let(row * width + step * lanes)
                    result.store(result.load(place, lanes) + message, place, lanes)
    return is_invalid.value
