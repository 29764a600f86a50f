"""The measuring process with the cores that it runs on. It can start before the search's own slow imports."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from autosparse.backends import backend_for
from autosparse.backends.codegen.cache import require_cache
from autosparse.formats import declare_format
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
    """This runs in the measuring process. `formats` are the declarations that the user's has made."""
    for declaration in formats:
        declare_format(*declaration)
    return backend_for(workload.device).bench(workload, seed)


class LocalRunner(Worker):
    def __init__(self) -> None:
        self._lock = DeviceLock()
        super().__init__(preload="autosparse.backends.cpu.codegen.kernel")

    def reserve(self, workload: Workload) -> bool:
        """Refuses what this machine cannot measure. False while another run has the cores or the GPU."""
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
        """Each thread that the worker has. Those that it starts later inherit that."""
        for thread in Path(f"/proc/{self._process.pid}/task").glob("*") if self._lock.cpus else ():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), self._lock.cpus)
