"""Running a pass on torch's tensors and threads."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from autosparse.backends.cpu.modules import load_pass
from autosparse.hardware.devices import host_cpu
from autosparse.hardware.threads import current_limit
from autosparse.runtime.pool import Code

_WORK_PER_THREAD = 50_000  # elements


def run_pass(function: Callable[..., Any], work: int, sizes: tuple[int, ...], *tensors: Any) -> int:
    """Run a pass whose arguments are the number of tasks, these sizes, and contiguous tensors or Nones."""
    tasks = max(1, min(work // _WORK_PER_THREAD, torch.get_num_threads(), current_limit()))
    code = _code(function, 1 + len(sizes), *[None if t is None else t.dtype for t in tensors])
    arrays = [(t.data_ptr(), 0) for t in tensors if t is not None]
    return code.run(True, tasks, tasks, tasks, *sizes, *arrays)


@functools.lru_cache(maxsize=64)
def _code(function: Callable[..., Any], sizes: int, *dtypes: Any) -> Code:
    names = [dtype and str(dtype).removeprefix("torch.") for dtype in dtypes]
    return load_pass(host_cpu(), function, (*["size"] * sizes, *names))
