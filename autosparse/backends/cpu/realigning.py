"""Moving a dense operand onto cache lines before a product. NumPy's large arrays start 16 bytes off."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autosparse.backends.base import PackedKernel
from autosparse.hardware.threads import current_limit
from autosparse.matrix.integers import ceil_div
from autosparse.runtime.arrays import CACHE_LINE, address_of, aligned_empty
from autosparse.runtime.launch import Program, Scratch
from autosparse.runtime.pool import Code

_MOST_BYTES = 16 << 20  # of all copies
_READS_FOR_A_SHARED_COPY, _READS_FOR_AN_OWN_COPY = 20, 12  # of each row: in all, and by each thread


def realigning(
    kernel: PackedKernel, arguments: list[Any], launch: Callable[[Code, list[Any]], Program]
) -> Program:
    """Return the kernel's program, which copies a misaligned operand if it is read often enough.

    Each thread makes its own copy of a small one, since a shared copy has to pass between the cores' caches.
    """
    pattern, spec, code = kernel.workload.pattern, kernel.plan.spec, kernel.code
    entries_per_read = 1 if spec.format.is_sliced else spec.format.height
    reads = pattern.nnz / entries_per_read / max(pattern.shape[1], 1)
    size, threads = pattern.shape[1] * spec.iteration.size * spec.itemsize, kernel.plan.config["threads"]
    stride = CACHE_LINE * (1 + ceil_div(size, CACHE_LINE))
    fits_l2 = size <= 1024 * spec.device.l2
    if fits_l2 and reads >= _READS_FOR_AN_OWN_COPY * threads and stride * threads <= _MOST_BYTES:
        wrapper = Code(code.pool, code.pool.realigned, code.merge)
        return launch(
            wrapper, [code.task, size, stride, _CallersMemory((1, _MOST_BYTES), "uint8"), *arguments]
        )
    if reads >= _READS_FOR_A_SHARED_COPY and size <= _MOST_BYTES:
        return _SharedCopy(launch(code, arguments), kernel, size).run
    return launch(code, arguments)


class _SharedCopy:
    def __init__(self, program: Program, kernel: PackedKernel, size: int) -> None:
        self._program, self._pool, self._bytes = program, kernel.code.pool, size
        self._threads, self._follows_limits = kernel.plan.config["threads"], kernel.workload.follows_limits

    def run(self, operands: Sequence[Any], out: Any, beside_torch: bool = False) -> object:
        *others, dense = operands
        source = dense[0] if type(dense) is tuple else address_of(dense)
        if source % CACHE_LINE:
            threads = min(self._threads, current_limit()) if self._follows_limits else self._threads
            self._pool.copy(_aligned.address, source, self._bytes, threads, beside_torch)
            operands = (*others, _aligned.memory)
        return self._program(operands, out, beside_torch)


class _AlignedMemory(threading.local):
    """One caller's room for such copies, which all kernels share. Only the part that is used takes memory."""

    def __init__(self) -> None:
        self.memory = aligned_empty((_MOST_BYTES,), np.dtype(np.uint8))
        self.address = address_of(self.memory)


_aligned = _AlignedMemory()


class _CallersMemory(Scratch):
    def new(self) -> np.ndarray:
        return _aligned.memory
