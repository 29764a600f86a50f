"""Queueing a compiled kernel's launches, with as little work for the host as possible."""

from __future__ import annotations

import threading
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

from autosparse.backends.cuda.binary import Binary
from autosparse.hardware import driver
from autosparse.matrix.integers import ceil_div
from autosparse.runtime import shutdown


class Launcher:
    """Holds all arguments in one block of 64-bit words, of which a call overwrites those that vary."""

    def __init__(
        self,
        binary: Binary,
        device: int,
        threads: Mapping[str, int],
        fixed: Mapping[str, int],
        varying: Sequence[str],
    ) -> None:
        """`threads` is the size of each grid. A launch takes those of the arguments that it names."""
        self._context, self._lock = driver.context(device), threading.Lock()
        shutdown.has_kernels = True
        self._words = array("q", [*fixed.values(), *(0 for _ in varying)])
        self._varying = memoryview(self._words)[len(fixed) :]  # the view also keeps the block from moving
        start = self._words.buffer_info()[0]
        addresses = {name: start + 8 * n for n, name in enumerate([*fixed, *varying])}
        self._parameter_lists: list[array[int]] = []
        self._launches: list[tuple[Any, int, int, int]] = []
        for launch, function in zip(binary.launches, binary.functions(self._context), strict=True):
            if blocks := ceil_div(threads[launch.grid], launch.block_threads):
                parameters = array("Q", [addresses[name] for name in launch.parameters])
                self._parameter_lists.append(parameters)
                self._launches.append((function, blocks, launch.block_threads, parameters.buffer_info()[0]))

    @shutdown.calls_kernels
    def __call__(self, stream: int, arguments: list[int]) -> None:
        """Queue the launches on a stream, without waiting. The driver copies the arguments as it does so."""
        if shutdown.exiting_thread:
            shutdown.park()
        context, api = self._context, self._context.api
        with self._lock:
            self._varying[:] = array("q", arguments)
            if status := api.cuCtxPushCurrent(context.handle)[0]:
                raise context.error("a kernel", status)
            try:
                for function, blocks, threads, parameters in self._launches:
                    [status] = api.cuLaunchKernel(
                        function, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, 0
                    )
                    if status:
                        raise context.error("a kernel", status)
            finally:
                api.cuCtxPopCurrent()
