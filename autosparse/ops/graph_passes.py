"""The passes that accelerated graph layers run on the CPU. An edge list's entries come in any order."""

from typing import Any

from autosparse.ops.structural import PassBuilder

_LANES = 16


def add_rows(k: PassBuilder, tasks: Any, count: Any, rows: Any, cols: Any, width: Any, *arrays: Any) -> Any:
    """Sum the weighted rows of each target's sources. Return 1 if an edge names no node.

    Each task looks at all edges, and takes those that lead to its own share of the targets.
    """
    target, source, weights, sources, result = arrays
    first = k.let(rows * k.task // tasks)
    share = k.let(rows * (k.task + 1) // tasks - first)
    for place in k.range(first * width, (first + share) * width):
        result[place] = 0
    is_invalid, vectors = k.variable(0), k.let(width // _LANES)
    for edge in k.range(0, count):
        row, column = k.let(target[edge]), k.let(source[edge])
        is_valid = _are_nodes(k, row, rows, column, cols)
        is_invalid.set(is_invalid.value | (1 - is_valid))
        with k.when(k.is_within(row - first, share * is_valid)):
            for start, stop, lanes in ((0, vectors, _LANES), (vectors * _LANES, width, 1)):
                for step in k.range(start, stop):
                    message = sources.load(column * width + step * lanes, lanes)
                    if weights is not None:
                        message = message * weights.load(edge)
                    place = k.let(row * width + step * lanes)
                    result.store(result.load(place, lanes) + message, place, lanes)
    return is_invalid.value


def normalize(k: PassBuilder, tasks: Any, given: Any, nodes: Any, target_line: Any, *arrays: Any) -> Any:
    """List the edges that are no loops, then a loop for each node, and weight them as a GCN does.

    Return their number, or -1 if an edge names no node. Both lists have two lines, one of them the targets.
    """
    old, new, weights, scales = arrays
    count, is_invalid = k.variable(nodes), k.variable(0)
    for edge in k.range(0, given):
        first, second = k.let(old[edge]), k.let(old[given + edge])
        is_invalid.set(is_invalid.value | (1 - _are_nodes(k, first, nodes, second, nodes)))
        count.set(count.value + k.select(first != second, 1, 0))
    total, place = k.let(count.value), k.variable(0)
    with k.when(is_invalid.value < 1):
        for edge in k.range(0, given):
            first, second = k.let(old[edge]), k.let(old[given + edge])
            new[place.value], new[total + place.value] = first, second
            place.set(place.value + k.select(first != second, 1, 0))
        for node in k.range(0, nodes):
            new[total - nodes + node], new[2 * total - nodes + node], scales[node] = node, node, 0
        for edge in k.range(0, total):
            target = k.let(new[target_line * total + edge])
            scales.store(scales.load(target) + 1, target)
        for node in k.range(0, nodes):
            scales.store(1 / k.sqrt(scales.load(node)), node)
        for edge in k.range(0, total):
            weights.store(scales.load(new[edge]) * scales.load(new[total + edge]), edge)
    return k.select(is_invalid.value < 1, total, -1)


def _are_nodes(k: PassBuilder, row: Any, rows: Any, column: Any, cols: Any) -> Any:
    return k.let(k.select(k.is_within(row, rows), k.select(k.is_within(column, cols), 1, 0), 0))


def draw_dropout(
    k: PassBuilder, tasks: Any, count: Any, seed: Any, threshold: Any, kept: Any, result: Any
) -> None:
    """Store `kept` where a 32-bit hash of the place and the seed reaches the threshold, or else zero."""
    low_32 = k.maximum(2**32 - 1, 0)  # a plain number would be cut to int32
    for place in k.range(count * k.task // tasks, count * (k.task + 1) // tasks):
        bits = k.let((place + seed) & low_32)
        for shift, factor, key in ((16, 0x7FEB352D, seed >> 32), (16, 0x21F0AAAD, 0), (15, 0x735A2D97, 0)):
            bits = k.let(((bits ^ bits >> shift) * factor ^ key) & low_32)
        result[place] = k.select((bits ^ bits >> 15) >= threshold, kept, 0)
