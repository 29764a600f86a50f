"""Memory for packed weights, in huge pages.

Decoding reads every weight once for each token. In small pages that takes many walks of the page tables,
and most weights are too small to fill a huge page of their own.
"""

import contextlib
import mmap
import threading

import numpy as np

from autosparse.matrix.integers import ceil_div
from autosparse.runtime.arrays import CACHE_LINE, address_of

_HUGE_PAGE, _BLOCK = 2 << 20, 8 << 20


class _Arena(threading.local):
    free = np.empty(0, np.uint8)  # the rest of the latest block. A block is let go with its last array


_arena = _Arena()


def zeros(size: int, dtype: np.dtype) -> np.ndarray:
    """Return an array that starts on a cache line, next to the one before it."""
    length = CACHE_LINE * ceil_div(size * dtype.itemsize, CACHE_LINE)
    if length > _BLOCK // 4:
        return _block(length).view(dtype)[:size]
    if length > len(_arena.free):
        _arena.free = _block(_BLOCK)
    memory, _arena.free = _arena.free[:length], _arena.free[length:]
    return memory.view(dtype)[:size]


def _block(length: int) -> np.ndarray:
    mapping = mmap.mmap(-1, length + _HUGE_PAGE, mmap.MAP_PRIVATE)
    memory = np.frombuffer(mapping, np.uint8)
    start = -address_of(memory) % _HUGE_PAGE
    with contextlib.suppress(AttributeError, OSError):  # a system without them
        mapping.madvise(mmap.MADV_HUGEPAGE, start, length)
    return memory[start : start + length]
