"""SpMV on values that are scales of the rows and columns: scale the vector, add it up, and scale the sums."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from autosparse.backends.cpu.modules import load_pass
from autosparse.hardware.threads import current_limit
from autosparse.matrix.scales import Scales
from autosparse.ops.structural import PassBuilder
from autosparse.runtime.arrays import aligned_empty
from autosparse.runtime.launch import Program
from autosparse.schedule.workload import Workload

_ELEMENTS_PER_THREAD = 1 << 15


class ScaledProgram:
    def __init__(self, sums: Program, scales: Scales, workload: Workload, threads: int) -> None:
        """`sums` multiplies by the matrix with all values one."""
        self._sums, self._scales, self._workload, self._threads = sums, scales, workload, threads
        name = workload.dtype.name
        if scales.columns is not None:
            self._scale_operand = load_pass(workload.cpu, _scale_operand, ("size", name, name, name))
        if scales.rows is not None:
            self._scale_result = load_pass(workload.cpu, _scale_result, ("size", name, name, name))
        self._largest = np.array([np.finfo(workload.dtype).max])
        self._scratch = threading.local()

    def run(self, operands: Sequence[Any], out: Any, beside_torch: bool = False) -> object:
        """Return True if the result may be wrong, as when a sum has overflowed before it was scaled."""
        rows, columns = self._scales
        if columns is not None:
            if not hasattr(self._scratch, "operand"):
                self._scratch.operand = aligned_empty(columns.shape, columns.dtype)
            team, scaled = self._team(columns), self._scratch.operand
            self._scale_operand.run(beside_torch, team, team, team, columns, *operands, scaled)
            operands = (scaled,)
        is_suspect = self._sums(operands, out, beside_torch)
        if rows is None or is_suspect:
            return is_suspect
        team = self._team(rows)
        return self._scale_result.run(beside_torch, team, team, team, rows, self._largest, out)

    def _team(self, scales: np.ndarray) -> int:
        team = min(self._threads, 1 + len(scales) // _ELEMENTS_PER_THREAD)
        return min(team, current_limit()) if team > 1 and self._workload.follows_limits else team


def _share(k: PassBuilder, tasks: Any, scales: Any) -> Any:
    return k.range(scales.shape[0] * k.task // tasks, scales.shape[0] * (k.task + 1) // tasks)


def _scale_operand(k: PassBuilder, tasks: Any, scales: Any, operand: Any, scaled: Any) -> None:
    for n in _share(k, tasks, scales):
        scaled.store(operand.load(n) * scales.load(n), n)


def _scale_result(k: PassBuilder, tasks: Any, scales: Any, largest: Any, result: Any) -> Any:
    """Return 1 unless every element is finite."""
    limit, is_finite = k.let(largest.load(0)), k.variable(1)
    for n in _share(k, tasks, scales):
        result.store(value := k.let(result.load(n) * scales.load(n)), n)
        is_finite.set(is_finite.value & k.select(value <= limit, 1, 0) & k.select(-limit <= value, 1, 0))
    return 1 - is_finite.value
