"""A quick digest of memory, which tells whether a caller's array has changed."""

from typing import Any

import numpy as np

from autosparse.ops.structural import Builder, Launcher

_LOW_HALF, _STEP = 0xFFFFFFFF, 0x9E3779B1
_SMALL_BYTES, _TASK_WORDS = 1 << 14, 1 << 15


def checksum(launch: Launcher, memory: np.ndarray) -> tuple[Any, ...]:
    """Of aligned bytes. A change to one 32-bit number always shows, and any other all but surely."""
    if len(memory) < _SMALL_BYTES:
        return (memory.tobytes(),)
    whole = len(memory) // 8
    sums = np.empty(-(-whole // _TASK_WORDS), np.int64)
    launch(_mix, len(sums), whole, memory[: 8 * whole].view(np.int64), sums)
    return sums.tobytes(), memory[8 * whole :].tobytes()


def _mix(k: Builder, count: Any, words: Any, sums: Any) -> None:
    """As UMAC's NH hash, it multiplies each word's halves, after adding a key that depends on its place."""
    total, first = k.variable(0), k.let(k.task * _TASK_WORDS)
    for n in k.range(0, k.minimum(count - first, _TASK_WORDS)):
        word = k.let(words[first + n] + (n + 1) * (_STEP << 15 | 1))
        total.set(total.value + (word & _LOW_HALF) * (word >> 32 & _LOW_HALF) + word)
    sums[k.task] = total.value
