"""The threads that kernels run on. pool.ll says how they work.

TVM's own pool is not used: it takes half the cores, changes the caller's affinity, hangs after a
fork, and stalls for milliseconds beside another library's spinning threads.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from autosparse.concurrency.lazy import cached_property
from autosparse.runtime import ffi, shutdown

_PF_FORKNOEXEC = 0x40  # see proc_pid_stat(5)


def pool_source(name: str = "pool.ll") -> str:
    """Return LLVM IR without a target, which a code generator makes into a module."""
    return Path(__file__).with_name(name).read_text()


class Pool:
    """Workers start when a call first wants them."""

    def __init__(self, module: ffi.Module) -> None:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # workers run its code while Python shuts down
        os.register_at_fork(after_in_child=module["forget_workers"])
        self._module, caller = module, module.get("python_caller")
        self._call = ffi.python_function(caller()) if caller else ffi.call_packed
        self._copy = Code(self, module["copy"])
        shutdown.has_kernels = True

    def bind(self, function: ffi.Object, *first: Any) -> Callable[..., int]:
        """Return a Python function that calls this one with these first arguments, without the GIL."""
        arguments = ffi.Arguments([function, *first])
        bound: Any = partial(self._call, arguments.packed)
        bound.arguments = arguments  # which keeps the memory that the packed ones point to
        return bound

    def runner(self, beside_torch: bool) -> ffi.Object:
        """Return `run(kernel, tasks, threads, *args)`, on torch's threads or on the pool's own."""
        return self._run_beside_torch if beside_torch else self._run

    def copy(self, target: int, source: int, size: int, threads: int, beside_torch: bool) -> None:
        """Copy so many bytes from one address to another."""
        self._copy.run(beside_torch, threads, threads, threads, target, source, size)

    @cached_property
    def realigned(self) -> ffi.Object:
        """A kernel that calls another on each thread's own aligned copy of the last operand."""
        return self._module["realigned"]

    @cached_property
    def swept(self) -> ffi.Object:
        """A kernel that calls another after each worker has read the last operand from start to end."""
        return self._module["swept"]

    @cached_property
    def _run(self) -> ffi.Object:
        return self._module["run"]

    @cached_property
    def _run_beside_torch(self) -> ffi.Object:
        for n, address in enumerate(_torch_openmp()):
            self._module["use_openmp"](n, address)
        return self._module["run_beside_torch"]


class Code:
    """A loaded kernel. `merge` adds its spare rows, which are its last argument, to the result."""

    def __init__(self, pool: Pool, task: ffi.Object, merge: ffi.Object | None = None) -> None:
        self.pool, self.task, self.merge = pool, task, merge
        self._runs: dict[bool, Callable[..., int]] = {}

    @shutdown.calls_kernels
    def run(self, beside_torch: bool, tasks: int, threads: int, *args: Any) -> int:
        """Run it once on these arguments. A `Launch` is quicker where most of them stay the same."""
        if shutdown.exiting_thread:
            shutdown.park()
        if beside_torch not in self._runs:
            self._runs[beside_torch] = self.pool.bind(self.pool.runner(beside_torch), self.task)
        return self._runs[beside_torch](tasks, threads, *args)


def _torch_openmp() -> list[int | None]:
    """Return the entry points of torch's OpenMP, if it is safe to use."""
    torch = sys.modules.get("torch")
    if torch is None or sys.platform != "linux" or _is_forked():
        return []
    library = ctypes.CDLL(torch._C.__file__)  # a lookup also searches the libraries that it needs
    names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_max_threads")
    if not all(hasattr(library, name) for name in names):
        return []
    return [ctypes.cast(library[name], ctypes.c_void_p).value for name in names]


def _is_forked() -> bool:
    """Return whether this process was forked, even if that was before autosparse was imported."""
    flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    return bool(int(flags) & _PF_FORKNOEXEC)
