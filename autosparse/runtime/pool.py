"""The threads that kernels run on. pool.ll says how they work.

TVM's own pool is not used: it takes half the cores, changes the caller's affinity, hangs after a
fork, and stalls for milliseconds beside another library's spinning threads.
"""

import ctypes
import os
from collections.abc import Callable
from importlib.resources import files
from typing import Any


def pool_source() -> str:
    """LLVM IR without a target, which a code generator makes into a module."""
    return files(__package__).joinpath("pool.ll").read_text()


def start_pool(module: Any) -> Callable[..., int]:
    """Returns `run(kernel, tasks, threads, *args)`. Workers start when a call first wants them."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(module))  # workers run its code while Python shuts down
    os.register_at_fork(after_in_child=module["forget_workers"])
    return module["run"]
