"""The measuring process with the cores that it runs on. It can start before the search's own slow imports."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from autosparse.hardware import driver
from autosparse.measure.locks import DeviceLock
from autosparse.measure.result import Result
from autosparse.measure.worker import Worker

if TYPE_CHECKING:
    from autosparse.schedule.workload import Workload


class Runner(Protocol):
    """What a tuner needs of a station, which may be on another machine."""

    @property
    def is_alive(self) -> bool: ...
    def reserve(self, workload: Workload) -> bool: ...
    def release(self) -> None: ...
    def host(self, make: Callable[..., Any], *args: Any) -> None: ...
    def call(self, method: str, *args: Any, timeout: float | None = None) -> Any: ...
    def attempt(self, method: str, *args: Any, timeout: float) -> Result: ...


class LocalRunner(Worker):
    def __init__(self) -> None:
        self._claim = DeviceLock()
        super().__init__(preload="autosparse.backends.cpu.codegen.kernel")

    def reserve(self, workload: Workload) -> bool:
        """Refuses what this machine cannot measure. False while another run has the cores or the GPU."""
        from autosparse.backends.codegen.cache import require_cache
        from autosparse.backends.cuda import nvcc
        from autosparse.measure.checks import require_room

        if workload.on_gpu:
            nvcc.find()
        require_room(workload)
        require_cache()
        if workload.on_gpu:
            return self._claim.take(1, driver.context(workload.gpu.ordinal).address)
        if taken := self._claim.take(workload.threads):
            self._pin()
        return taken

    def release(self) -> None:
        self._claim.release()

    def close(self) -> None:
        super().close()
        self.release()

    def _start(self) -> None:
        super()._start()
        self._pin()

    def _pin(self) -> None:
        """Each thread that the worker has. Those that it starts later inherit that."""
        for thread in Path(f"/proc/{self._process.pid}/task").glob("*") if self._claim.cpus else ():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), self._claim.cpus)
