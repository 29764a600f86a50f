"""Copying values into another order, on several threads."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from autosparse.errors import CompileError
from autosparse.formats.base import fill_slots
from autosparse.ops.structural import Launcher, PassBuilder


def gather(launch: Launcher | None, values: np.ndarray, entries: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Write the values of these entries to `out`, which has their dtype, and zero for an entry of -1."""
    if launch and _is_words(values):
        with contextlib.suppress(CompileError):
            launch(_gather, launch.tasks, launch.tasks, len(entries), entries, _bits(values), _bits(out))
            return out
    return fill_slots(entries, values, out.dtype, out)


def gathers_itself(launch: Launcher | None, values: np.ndarray, entries: np.ndarray) -> bool:
    """Return whether `values[entries]` is the same as `values`."""
    if launch and _is_words(values):
        with contextlib.suppress(CompileError):
            return not launch(_compare, launch.tasks, launch.tasks, len(entries), entries, _bits(values))
    return np.array_equal(values, values[entries])


def _is_words(values: np.ndarray) -> bool:
    return values.itemsize <= 8 and values.flags.c_contiguous and values.ctypes.data % values.itemsize == 0


def _bits(values: np.ndarray) -> np.ndarray:
    return values.view(f"i{values.itemsize}")


def _gather(k: PassBuilder, tasks: Any, count: Any, entries: Any, values: Any, out: Any) -> None:
    for slot in k.range(count * k.task // tasks, count * (k.task + 1) // tasks):
        entry = k.let(entries[slot])
        out[slot] = values[k.maximum(entry, 0)] & ~(entry >> 63)


def _compare(k: PassBuilder, tasks: Any, count: Any, entries: Any, values: Any) -> Any:
    differences = k.variable(0)
    for slot in k.range(count * k.task // tasks, count * (k.task + 1) // tasks):
        differences.set(differences.value | values[slot] ^ values[entries[slot]])
    return differences.value
