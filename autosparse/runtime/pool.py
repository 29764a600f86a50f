"""The threads that kernels run on. pool.ll says how they work.

TVM's own pool is not used: it takes half the cores, changes the caller's affinity, hangs after a
fork, and stalls for milliseconds beside another library's spinning threads.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

_PF_FORKNOEXEC = 0x40  # see proc_pid_stat(5)


def pool_source() -> str:
    """LLVM IR without a target, which a code generator makes into a module."""
    return files(__package__).joinpath("pool.ll").read_text()


class Pool:
    """Workers start when a call first wants them."""

    def __init__(self, module: Any) -> None:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(module))  # workers run its code while Python shuts down
        os.register_at_fork(after_in_child=module["forget_workers"])
        for n, address in enumerate(_torch_openmp()):
            module["use_openmp"](n, address)
        # Each takes (kernel, tasks, threads, *args). Index them by whether the caller works in torch.
        self.launchers: tuple[Callable[..., int], ...] = (module["run"], module["run_beside_torch"])
        self._copy = module["copy"]

    def copy(self, target: int, source: int, size: int, threads: int, beside_torch: bool) -> None:
        """Copy so many bytes from one address to another."""
        self.launchers[beside_torch](self._copy, threads, threads, threads, target, source, size)


def _torch_openmp() -> list[int | None]:
    """The entry points of torch's OpenMP, if it is safe to use. tvm_ffi has imported torch if it can."""
    torch = sys.modules.get("torch")
    if torch is None or sys.platform != "linux" or _is_forked():
        return []
    library = ctypes.CDLL(torch._C.__file__)  # a lookup also searches the libraries that it needs
    names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_max_threads")
    if not all(hasattr(library, name) for name in names):
        return []
    return [ctypes.cast(library[name], ctypes.c_void_p).value for name in names]


def _is_forked() -> bool:
    """Whether this process is a copy of its parent, which may have forked before it imported this."""
    flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    return bool(int(flags) & _PF_FORKNOEXEC)
