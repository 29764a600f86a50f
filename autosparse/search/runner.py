"""The measuring process, and the cores that it runs on.

This module imports little, so the process can start while the search's own slow imports load.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from autosparse.backends import backend_for
from autosparse.backends.codegen.cache import require_cache
from autosparse.formats import repeat_declarations
from autosparse.measure.bench import Bench
from autosparse.measure.checks import require_room
from autosparse.measure.locks import DeviceLock
from autosparse.measure.trials import BenchHost
from autosparse.measure.worker import Worker
from autosparse.schedule.workload import Workload


class Runner(BenchHost, Protocol):
    """What a tuner needs of a measuring process, which may be on another machine."""

    def reserve(self, workload: Workload) -> bool: ...
    def release(self) -> None: ...


def make_bench(workload: Workload, seed: int, formats: Sequence[Any]) -> Bench:
    """Create a bench in the measuring process, after repeating the user's declarations of formats there."""
    repeat_declarations(formats)
    return backend_for(workload.device).bench(workload, seed)


class LocalRunner(Worker):
    """A measuring process on this machine, pinned to the cores that it has reserved."""

    def __init__(self) -> None:
        self._lock = DeviceLock()
        super().__init__(preload="autosparse.backends.cpu.codegen.kernel")

    def reserve(self, workload: Workload) -> bool:
        """Lock the workload's cores or GPU, and return False if another run has them.

        Raise an error if this machine cannot measure the workload at all.
        """
        require_room(workload)
        require_cache()
        if taken := backend_for(workload.device).reserve(self._lock, workload):
            self._pin()
        return taken

    def release(self) -> None:
        self._lock.release()

    def close(self) -> None:
        super().close()
        self.release()

    def _start(self) -> None:
        super()._start()
        self._pin()

    def _pin(self) -> None:
        """Pin each of the worker's threads to the reserved cores. Threads that start later inherit that."""
        if not self._lock.cpus:
            return
        for thread in Path(f"/proc/{self._process.pid}/task").glob("*"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), self._lock.cpus)
