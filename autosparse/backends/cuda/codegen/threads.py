"""Launches, and what the lanes of a warp do together.

Every shuffle and barrier names the whole warp, so all 32 lanes must reach it: no lane leaves early, and a
loop that holds one runs as often as its busiest lane needs.
"""

from __future__ import annotations

from collections.abc import Iterator

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import Expr, Register, i64, is_static, let, when
from autosparse.backends.cuda.partial_config import WARP


def i32(value: Expr) -> Expr:
    """A unit's steps are counted in 32 bits, which halves the instructions. Addresses have 64."""
    return T.int32(value) if isinstance(value, int) else T.cast(value, "int32")


def launch(threads: Expr, block: int) -> Iterator[tuple[Expr, Expr]]:
    """A kernel of at least so many threads. Gives the block's number, and the thread's in it."""
    with (
        when(threads > 0),
        T.thread_binding(0, i32((threads + block - 1) // block), thread="blockIdx.x") as number,
        T.thread_binding(0, block, thread="threadIdx.x") as thread,
    ):
        yield i64(number), thread


def times(count: Expr) -> Iterator[Expr]:
    with T.serial(i32(0), i32(count)) as counter:
        yield counter


def ceiling(count: Expr, size: int) -> Expr:
    return (count + size - 1) // size if is_static(count) else T.truncdiv(count + (size - 1), size)


def divided(number: Expr, size: Expr) -> tuple[Expr, Expr]:
    """The quotient and the rest, of numbers that are not negative."""
    if is_static(size, 1):
        return number, 0
    return let(T.truncdiv(number, size)), let(T.truncmod(number, size))


def distances(first: int, end: int) -> list[int]:
    """The steps of a butterfly, after which lanes `first` apart within `end` have all met."""
    return [1 << bit for bit in range(first.bit_length() - 1, end.bit_length() - 1)]


def of_other_lane(value: Expr, distance: int) -> Expr:
    dtype = str(value.ty.dtype)
    shuffle = T.call_extern(dtype, "__shfl_xor_sync", T.uint32(0xFFFFFFFF), value, distance, WARP)
    return Register(dtype, 1, shuffle).value


def most_in_warp(count: Expr, group_lanes: int) -> Expr:
    for distance in distances(group_lanes, WARP):
        count = let(count)
        count = T.max(count, of_other_lane(count, distance))
    return let(count)


def barrier() -> None:
    """What lanes wrote to shared memory before it, all can read after it."""
    T.evaluate(T.call_extern("void", "__syncwarp", T.uint32(0xFFFFFFFF)))
