"""The cores and memory that a container's control groups allow, in version 1 or 2 of their interface."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIPS, _ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


@functools.cache
def core_quota() -> float:
    """Return the cores' worth of time that this process may use, rounded up, or infinity."""
    quotas = [math.inf]
    for group in _groups("cpu"):
        version_1 = _read(group / "cpu.cfs_quota_us") + _read(group / "cpu.cfs_period_us")
        match _read(group / "cpu.max") or version_1:
            case [quota, period] if quota.isdigit():
                quotas.append(math.ceil(int(quota) / int(period)))
    return min(quotas)


def memory_limit() -> int:
    """Return the bytes that this process may use: the machine's memory, or its container's."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _groups("memory"):
        words = _read(group / "memory.max") + _read(group / "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


def available_memory() -> int:
    """Return the bytes that this process could still get without swapping, as far as Linux tells."""
    lines = (line.split() for line in _read(Path("/proc/meminfo"), separator="\n"))
    return min([memory_limit(), *(int(words[1]) << 10 for words in lines if words[0] == "MemAvailable:")])


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's groups and of all above them, since any may set a limit."""
    for line in _read(_MEMBERSHIPS, separator="\n"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, own = _ROOT / controller if controllers else _ROOT, Path(path.lstrip("/"))
            yield from (mount / folder for folder in (own, *own.parents))


def _read(file: Path, separator: str | None = None) -> list[str]:
    with contextlib.suppress(OSError):
        return file.read_text().strip().split(separator)
    return []
