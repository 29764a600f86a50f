"""Locks on a machine's cores and GPUs, so that no two measurements share one.

Each is a lock on a file, which the system releases when its process ends, however that happens.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
from pathlib import Path

from autosparse.errors import TuningError
from autosparse.hardware.threads import physical_cores


class DeviceLock:
    """An exclusive hold on some physical cores, and perhaps a GPU."""

    def __init__(self) -> None:
        self.cpus: set[int] = set()
        self._files: list[int] = []

    def take(self, cores: int, gpu: str | None = None) -> bool:
        """Lock this many usable cores and the GPU at that bus address, or return False with none."""
        self.release()
        own = physical_cores()
        wanted = min(cores, len(own))
        for core, cpus in own.items():
            if wanted and self._lock(f"core-{core}"):
                wanted -= 1
                self.cpus |= cpus
        if not wanted and (gpu is None or self._lock(f"gpu-{gpu}")):
            return True
        self.release()
        return False

    def release(self) -> None:
        self.cpus = set()
        while self._files:
            fcntl.flock(file := self._files.pop(), fcntl.LOCK_UN)  # a forked child may have it open too
            os.close(file)

    def _lock(self, name: str) -> bool:
        """Try to lock a file.

        All users share these, so they are opened read-only and never through a link.
        """
        path = Path(os.environ.get("AUTOSPARSE_LOCKS") or "/tmp", f"autosparse-{name}.lock")
        try:
            with contextlib.suppress(FileExistsError):
                os.fchmod(new := os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL, 0o444), 0o444)
                os.close(new)
            file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError as error:
            raise TuningError(
                f"cannot lock {path}: {error.strerror}. Set AUTOSPARSE_LOCKS to a folder"
            ) from None
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(file)
            return False
        self._files.append(file)
        return True
