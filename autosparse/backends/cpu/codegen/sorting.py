"""A bitonic merge sort on vectors of integers. No branch depends on the keys."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import Array, Expr, as_long_as, constant, let, pick, splat
from autosparse.backends.codegen.pass_builder import PassBuilder
from autosparse.backends.cpu.codegen.routines import between
from autosparse.backends.cpu.routines.spgemm_scratch import SORT_LANES as LANES

# In each step, lane `n` is compared with lane `n ^ step`.
_SORT_VECTOR = (1, 3, 1, 7, 2, 1, 15, 4, 2, 1)
_MERGE_VECTOR = (8, 4, 2, 1)


def sort(k: PassBuilder, keys: Array, length: Expr) -> None:
    """Sort so many keys in place. Up to `LANES` elements after them are overwritten.

    Every comparison puts the smaller key first, so those with a vector past the end can be left out.
    """
    vectors, run = let((length + LANES - 1) // LANES), k.variable(1)
    highest = constant(np.iinfo(keys.dtype).max, keys.dtype, LANES)
    for n in between(0, vectors):
        is_key = T.Ramp(T.int32(0), T.int32(1), LANES) < splat(
            T.cast(k.minimum(length - n * LANES, LANES), "int32"), LANES
        )
        vector = T.Select(is_key, keys.load(n * LANES, LANES), highest)
        keys.store(_within_vector(vector, _SORT_VECTOR), n * LANES, LANES)
    with as_long_as(run.value < vectors):
        for upper in _having_bit(k, run.value, vectors):
            _exchange(keys, upper ^ (2 * run.value - 1), upper, mirrored=True)
        distance = k.variable(run.value >> 1)
        with as_long_as(distance.value > 0):
            for upper in _having_bit(k, distance.value, vectors):
                _exchange(keys, upper - distance.value, upper, mirrored=False)
            distance.set(distance.value >> 1)
        for n in between(0, vectors):
            keys.store(_within_vector(keys.load(n * LANES, LANES), _MERGE_VECTOR), n * LANES, LANES)
        run.set(2 * run.value)


def _having_bit(k: PassBuilder, bit: Expr, stop: Expr) -> Iterator[Expr]:
    """Loop over the numbers below `stop` that have this bit set."""
    number = k.variable(bit)
    with as_long_as(number.value < stop):
        yield let(number.value)
        number.set(number.value + 1 | bit)


def _exchange(keys: Array, lower: Expr, upper: Expr, *, mirrored: bool) -> None:
    """Leave the smaller of each pair of keys in the lower vector. Mirrored, its first lane meets the last."""
    lanes = range(LANES)[:: -1 if mirrored else 1]
    a, b = let(keys.load(lower * LANES, LANES)), let(pick(keys.load(upper * LANES, LANES), LANES, lanes))
    keys.store(T.min(a, b), lower * LANES, LANES)
    keys.store(pick(T.max(a, b), LANES, lanes), upper * LANES, LANES)


def _within_vector(vector: Expr, steps: tuple[int, ...]) -> Expr:
    for step in steps:
        vector = let(vector)
        partners = let(pick(vector, LANES, [lane ^ step for lane in range(LANES)]))
        chosen = [lane if lane < lane ^ step else LANES + lane for lane in range(LANES)]
        vector = T.Shuffle([T.min(vector, partners), T.max(vector, partners)], chosen)
    return vector
