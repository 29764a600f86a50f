"""A compiled kernel with the sizes and the packed arrays of one matrix."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from autosparse.backends.cuda.binary import Binary
from autosparse.backends.cuda.launcher import Launcher
from autosparse.backends.cuda.partial_config import WARP
from autosparse.backends.cuda.plan import CudaSpec, SourceSpec
from autosparse.hardware import driver
from autosparse.matrix.integers import ceil_div
from autosparse.ops.iteration import HEADS, RESULT, IterationSpace
from autosparse.ops.terms import VALUE
from autosparse.runtime.gpu_arrays import GpuArray, LibraryArray

Load = Callable[[SourceSpec], Binary]  # takes a kernel from the cache, or from a bundle


class Sizes(NamedTuple):
    """The counts that a kernel is told, as in `plan.SIZES`, and the lines of scratch that it needs."""

    rows: int
    columns: int
    items: int
    merges: int = 0
    scratch_lines: int = 0
    shared_items: int = 0


class ResidentArray:
    """An array that stays on the GPU between calls. It is allocated by the library of the first call."""

    def __init__(self, contents: np.ndarray, like: GpuArray) -> None:
        self._array = like.upload(contents)
        self.address = self._array.address
        self._only_stream = like.stream if isinstance(like, LibraryArray) else None

    def use_on(self, stream: int) -> None:
        """Note a stream that reads it. torch and CuPy reuse freed memory as if its own were the only one."""
        if self._only_stream not in (None, stream):
            self._only_stream = None
            weakref.finalize(self, _release_when_idle, self._array).atexit = False


def _release_when_idle(array: GpuArray) -> None:
    """Wait for the GPU. The finalizer holds the array until this returns."""
    driver.context(array.device).finish_work()


class CudaProgram:
    """A call passes the addresses of the inputs, the result, the scratch array and the arrays in `passed`.

    The inputs are the operands, after the values if the kernel reads those and they are not resident.
    The scratch array is each call's own, so that streams share nothing that is written.
    """

    def __init__(
        self,
        load: Load,
        spec: CudaSpec,
        device: int,
        sizes: Sizes,
        iteration: IterationSpace,
        resident: Mapping[str, ResidentArray],
        passed: Sequence[str] = (),
    ) -> None:
        self._resident, self._last_stream = list(resident.values()), -1
        groups_per_item = spec.groups_per_item(iteration.extents)
        line = groups_per_item * spec.accumulator_count * spec.feature_lanes
        self.scratch_shape = (sizes.scratch_lines * line,) if spec.merges and sizes.scratch_lines else None
        self.scratch_dtype = np.dtype(spec.accumulator)

        def threads_for(items: int) -> int:
            blocks = ceil_div(items, spec.items_per_block) * (groups_per_item // spec.heads_in_warp)
            return blocks * spec.warps * WARP

        threads = {
            "items": threads_for(sizes.items),
            "merges": threads_for(sizes.merges),
            "cells": iteration.extents[HEADS] * sizes.rows * sizes.columns,
        }
        fixed = {f"{name}_count": count for name, count in sizes._asdict().items()}
        if spec.is_open:
            fixed |= {f"open{n}": number for n, number in enumerate(iteration.numbers())}
        fixed |= {name: array.address for name, array in resident.items()}
        varying = [*(f"operand{n}" for n in range(len(spec.operands))), RESULT, "scratch", *passed]
        if VALUE.name in spec.arrays and VALUE.name not in resident:
            varying.insert(0, VALUE.name)
        self._launcher = Launcher(load(spec), device, threads, fixed, varying)

    def launch(self, stream: int, addresses: list[int]) -> None:
        if stream != self._last_stream:
            for array in self._resident:
                array.use_on(stream)
            self._last_stream = stream
        self._launcher(stream, addresses)

    def new_scratch(self, like: GpuArray) -> GpuArray | None:
        return like.empty(self.scratch_shape, self.scratch_dtype) if self.scratch_shape else None

    def run(
        self,
        inputs: Sequence[GpuArray],
        out: GpuArray,
        scratch: GpuArray | None,
        passed: Sequence[int] = (),
    ) -> None:
        """Queue a call on the current stream of the result's library."""
        addresses = [array.address if array else 0 for array in (*inputs, out, scratch)]
        self.launch(out.stream, [*addresses, *passed])
