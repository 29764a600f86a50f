"""Launches, and what the lanes of a warp do together.

Every shuffle and barrier names the whole warp, so all 32 lanes must reach it: no lane leaves early, and a
loop that holds one runs as often as its busiest lane needs.
"""

from __future__ import annotations

from collections.abc import Iterator

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import Expr, Register, i64, is_static, let
from autosparse.backends.cuda.partial_config import WARP

_MOST_BLOCKS = 2**31 - 1


def i32(value: Expr) -> Expr:
    """Cast to 32 bits. Counting steps in those halves the instructions, and only addresses need 64."""
    return T.int32(value) if isinstance(value, int) else T.cast(value, "int32")


class Launches:
    """The launches of one kernel, in order. The host works out the size of each from the name of its grid."""

    def __init__(self) -> None:
        self.grids: list[str] = []

    def launch(self, grid: str, block_threads: int) -> Iterator[tuple[Expr, Expr]]:
        """Emit the caller's loop body as a launch. Yield the block's number, and the thread's within it."""
        self.grids.append(grid)
        with (
            T.thread_binding(0, _MOST_BLOCKS, thread="blockIdx.x") as block,
            T.thread_binding(0, block_threads, thread="threadIdx.x") as thread,
        ):
            yield i64(block), thread


def repeat(count: Expr) -> Iterator[Expr]:
    with T.serial(i32(0), i32(count)) as counter:
        yield counter


def ceil_divide(count: Expr, size: int) -> Expr:
    return (count + size - 1) // size if is_static(count) else T.truncdiv(count + (size - 1), size)


def divide_with_remainder(number: Expr, size: Expr) -> tuple[Expr, Expr]:
    """Return the quotient and remainder of numbers that are not negative."""
    if is_static(size, 1):
        return number, 0
    return let(T.truncdiv(number, size)), let(T.truncmod(number, size))


def butterfly_distances(first: int, end: int) -> list[int]:
    """Return the shuffle distances that combine all lanes which lie `first` apart within `end` lanes."""
    return [1 << bit for bit in range(first.bit_length() - 1, end.bit_length() - 1)]


def shuffle_xor(value: Expr, distance: int) -> Expr:
    dtype = str(value.ty.dtype)
    shuffle = T.call_extern(dtype, "__shfl_xor_sync", T.uint32(0xFFFFFFFF), value, distance, WARP)
    return Register(dtype, 1, shuffle).value


def warp_max(count: Expr, group_lanes: int) -> Expr:
    for distance in butterfly_distances(group_lanes, WARP):
        count = let(count)
        count = T.max(count, shuffle_xor(count, distance))
    return let(count)


def warp_barrier() -> None:
    """Wait for the warp, so that all lanes can read what any has written to shared memory."""
    T.evaluate(T.call_extern("void", "__syncwarp", T.uint32(0xFFFFFFFF)))


def block_barrier() -> None:
    """Wait for the block. All of its threads must reach the same barrier."""
    T.evaluate(T.call_extern("void", "__syncthreads"))
