"""An exact test that a sparse weight still holds what it did, on all threads and at the speed of memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from autosparse.backends.cpu.modules import load_pass
from autosparse.dtypes import is_integer
from autosparse.hardware.devices import host_cpu
from autosparse.hardware.threads import allowed_threads, current_limit
from autosparse.matrix.integers import ceil_div
from autosparse.ops.structural import PassBuilder, kinds_of

_BLOCK = 2048  # elements, which stay in the cache from counting until comparing


class Witness:
    """The elements of an array at some cells. If `is_whole`, it also knows that all the others are zero."""

    def __init__(self, array: np.ndarray, cells: np.ndarray, is_whole: bool) -> None:
        bits = array.reshape(-1).view(f"i{array.itemsize}")
        self._blocks, self._threads = ceil_div(bits.size, _BLOCK), allowed_threads()
        magnitude = -1 if is_integer(array.dtype) else np.iinfo(bits.dtype).max  # -0.0 is zero too
        starts = cells.searchsorted(np.arange(self._blocks + 1) * _BLOCK)
        offsets = (cells % _BLOCK).astype(np.uint16)
        self._arguments = bits.size, int(is_whole), magnitude, starts, offsets, bits[cells]
        self._code = load_pass(host_cpu(), _differs, kinds_of((0, *self._arguments, bits)))

    def matches(self, address: int) -> bool:
        """Test the contiguous array at this address, which must have the first one's size and dtype."""
        tasks = min(self._threads, current_limit(), self._blocks)
        return not self._code.run(True, tasks, tasks, tasks, *self._arguments, (address, 0))


def _differs(
    k: PassBuilder,
    tasks: Any,
    size: Any,
    is_whole: Any,
    magnitude: Any,
    starts: Any,
    offsets: Any,
    known: Any,
    bits: Any,
) -> Any:
    """Return zero only if the cells hold what is known, and a whole array has nothing beside them."""
    blocks, changes = k.let((size + _BLOCK - 1) // _BLOCK), k.variable(0)
    for block in k.range(blocks * k.task // tasks, blocks * (k.task + 1) // tasks):
        first, start, end = k.let(block * _BLOCK), k.let(starts[block]), k.let(starts[block + 1])
        with k.when(is_whole > 0):
            count = k.variable(0)
            for cell in k.range(first, k.minimum(first + _BLOCK, size)):
                count.set(count.value + k.select((bits[cell] & magnitude) != 0, 1, 0))
            changes.set(changes.value | count.value ^ end - start)
        for entry in k.range(start, end):
            changes.set(changes.value | bits[first + offsets[entry]] ^ known[entry])
    return changes.value
