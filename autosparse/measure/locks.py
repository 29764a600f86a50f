"""Claims on a machine's cores and GPUs, so that no two measurements share one.

A claim is a lock on a file, which the system lifts when its process ends, however that happens.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections import defaultdict
from pathlib import Path

from autosparse.errors import TuningError


class DeviceLock:
    def __init__(self) -> None:
        self.cpus: set[int] = set()
        self._files: list[int] = []

    def take(self, cores: int, gpu: str | None = None) -> bool:
        """So many of the cores that this process may use, and the GPU at that bus address. All or nothing."""
        self.release()
        own = _physical_cores()
        wanted = min(cores, len(own))
        for core, cpus in own.items():
            if wanted and self._lock(f"core-{core}"):
                wanted -= 1
                self.cpus |= cpus
        if taken := not wanted and (gpu is None or self._lock(f"gpu-{gpu}")):
            return taken
        self.release()
        return False

    def release(self) -> None:
        self.cpus = set()
        while self._files:
            fcntl.flock(file := self._files.pop(), fcntl.LOCK_UN)  # a forked child may have it open too
            os.close(file)

    def _lock(self, name: str) -> bool:
        """All users share the files, so they are only ever opened to read, and never through a link."""
        path = Path(os.environ.get("AUTOSPARSE_LOCKS") or "/tmp", f"autosparse-{name}.lock")
        try:
            with contextlib.suppress(FileExistsError):
                os.fchmod(new := os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL, 0o444), 0o444)
                os.close(new)
            file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError as error:
            raise TuningError(
                f"cannot claim {path}: {error.strerror}. Set AUTOSPARSE_LOCKS to a folder"
            ) from None
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(file)
            return False
        self._files.append(file)
        return True


def _physical_cores() -> dict[str, set[int]]:
    """The hardware threads that this process may use, by the core that they share."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = defaultdict(set)
    for cpu in sorted(allowed):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores[siblings.read_text().strip() if siblings.exists() else str(cpu)].add(cpu)
    return cores
