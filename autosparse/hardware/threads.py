"""How many threads a kernel may use: what the machine has, within the limits that the user has set."""

import functools
import os
import sys
from collections import defaultdict
from importlib.util import find_spec
from numbers import Integral
from pathlib import Path

from autosparse.errors import InputError
from autosparse.hardware.cgroups import core_quota

MAX_THREADS = 256  # the mailboxes in runtime/pool.ll

_threadpoolctl_limit = MAX_THREADS


def thread_limit(threads: int | None) -> int:
    """Check a number of threads. None is as many as are allowed now."""
    if threads is None:
        return min(allowed_threads(), current_limit())
    if not isinstance(threads, Integral) or not 1 <= threads <= MAX_THREADS:
        raise InputError(f"threads must be 1 to {MAX_THREADS}, got {threads!r}")
    return int(threads)


def machine_threads() -> int:
    """Return this process's hardware threads, under its affinity mask and its container's quota."""
    return int(min(len(_own_cpus()), core_quota(), MAX_THREADS))


def allowed_threads() -> int:
    """Return those that `OMP_NUM_THREADS` leaves. Its first number counts, as it does for OpenMP."""
    first = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(machine_threads(), int(first) if first.isdecimal() and int(first) else MAX_THREADS)


def current_limit() -> int:
    """Return the limit of threadpoolctl and of `torch.set_num_threads`, which may change between two calls.

    torch starts with one thread for each physical core, and that is no limit of the user's.
    """
    torch = sys.modules.get("torch")
    if torch is not None and (threads := torch.get_num_threads()) < _core_count():
        return min(threads, _threadpoolctl_limit)
    return _threadpoolctl_limit


def physical_cores() -> dict[str, set[int]]:
    """Return the hardware threads that this process may use, by the core that they share."""
    cores = defaultdict(set)
    for cpu in sorted(_own_cpus()):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores[siblings.read_text().strip() if siblings.exists() else str(cpu)].add(cpu)
    return cores


def register_with_threadpoolctl() -> None:
    """Let `threadpool_limits` reach the kernels' threads, as it does OpenMP's."""
    if find_spec("threadpoolctl") is None:
        return
    import threadpoolctl

    class Controller(threadpoolctl.LibController):
        user_api, internal_api = "openmp", "autosparse"
        # A controller belongs to a loaded library. The pool is generated code on the C library's threads.
        filename_prefixes, check_symbols = ("libc.so", "libc-2", "libsystem.b"), ("malloc",)

        def get_num_threads(self) -> int:
            return min(allowed_threads(), _threadpoolctl_limit)

        def set_num_threads(self, num_threads: int) -> None:
            global _threadpoolctl_limit
            _threadpoolctl_limit = max(num_threads, 1)

        def get_version(self) -> None:
            return None

    threadpoolctl.register(Controller)


@functools.cache
def _core_count() -> int:
    return len(physical_cores())


def _own_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
