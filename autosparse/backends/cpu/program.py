"""A packed CPU kernel, joined to the matrix's values and then to its operands' shapes."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from autosparse.backends.base import PackedKernel
from autosparse.backends.cpu.arguments import arguments_for, shape_numbers, task_count
from autosparse.backends.cpu.plan import CpuPlan
from autosparse.backends.cpu.values import pack_values
from autosparse.dtypes import numpy_dtype
from autosparse.errors import InputTypeError
from autosparse.hardware.threads import current_limit
from autosparse.ops.formulas import Shape
from autosparse.ops.terms import VALUE
from autosparse.runtime.arrays import CACHE_LINE, address_of, aligned_empty
from autosparse.runtime.call import Call, host_call
from autosparse.runtime.launch import Launch, Program
from autosparse.runtime.operands import Operands
from autosparse.runtime.pool import Pool
from autosparse.runtime.values import Values
from autosparse.schedule.workload import Workload

_REALIGN_FROM_READS, _REALIGN_UP_TO_BYTES = 20, 16 << 20


class CpuBoundKernel:
    def __init__(self, kernel: PackedKernel, values: Values, plain: Callable[[], PackedKernel]) -> None:
        """`plain` builds the default kernel, for the rare call in which padding meets an Inf or a NaN."""
        self._kernel, self._values, self._plain = kernel, values, plain
        self.packed_values = pack_values(kernel, values)
        self.written_dtype = numpy_dtype(kernel.plan.spec.result_dtype)

    def prepare(self, operands: Operands, dtype: np.dtype) -> Call:
        if operands.target != "cpu":
            raise InputTypeError(
                "this kernel is for the CPU, got arrays on a GPU: compile it with target='cuda'"
            )

        def exact() -> Program:
            return CpuBoundKernel(self._plain(), self._values, self._plain).program(operands.shapes)

        program = self.program(operands.shapes) if math.prod(operands.result_shape) else _do_nothing
        dtypes = self._kernel.workload.dtype, self.written_dtype, dtype
        return host_call(program, exact, operands.types, operands.result_shape, dtypes, operands.in_torch)

    def program(self, shapes: Mapping[str, Shape]) -> Program:
        """Return the program for operands of these shapes."""
        return program_for(self._kernel, shapes, self.packed_values)


class CpuOpenKernel:
    """A kernel that pads nothing and is bound to no values: its calls take them as their first operand."""

    def __init__(self, kernel: PackedKernel) -> None:
        self._kernel = kernel

    def prepare(self, operands: Operands, dtype: np.dtype) -> Call:
        program = _do_nothing
        if math.prod(operands.result_shape):
            program = program_for(self._kernel, operands.shapes, {VALUE.name: None}, per_call=(VALUE.name,))
        dtypes = self._kernel.workload.dtype, numpy_dtype(self._kernel.plan.spec.result_dtype), dtype
        return host_call(
            program, lambda: program, operands.types, operands.result_shape, dtypes, operands.in_torch
        )


def program_for(
    kernel: PackedKernel, shapes: Mapping[str, Shape], values: Mapping[str, Any], per_call: Sequence[str] = ()
) -> Any:
    """`per_call` names the last of the kernel's arguments, which then come with each call's operands."""
    workload, plan, layout = kernel.workload, kernel.plan, kernel.layout
    if kernel.code is None:
        return _do_nothing
    threads, numbers = plan.config["threads"], shape_numbers(workload, plan, shapes)
    arguments = arguments_for(workload, plan, layout, values, numbers)
    fixed = [argument for name, argument in arguments.items() if name not in per_call]
    tasks = task_count(plan, layout, numbers)
    launch = Launch(kernel.code, tasks, threads, fixed, layout.spare_rows, workload.follows_limits)
    if plan.may_realign and _repays_a_copy(workload, plan):
        return _Realigning(launch.run, kernel.code.pool, workload, threads).run
    return launch.run


def _repays_a_copy(workload: Workload, plan: CpuPlan) -> bool:
    """Return whether a dense operand that is off the cache lines is read often enough to be worth moving."""
    columns, spec = workload.pattern.shape[1], plan.spec
    reads_per_row = workload.pattern.nnz / spec.format.height / max(columns, 1)
    size = columns * spec.iteration.size * spec.itemsize
    return reads_per_row >= _REALIGN_FROM_READS and 0 < size <= _REALIGN_UP_TO_BYTES


class _Realigning:
    """A program that first moves its operand onto cache lines. NumPy's large arrays start 16 bytes off."""

    def __init__(self, program: Program, pool: Pool, workload: Workload, threads: int) -> None:
        [shape] = workload.operand_shapes.values()
        self._program, self._pool, self._bytes = program, pool, math.prod(shape) * workload.dtype.itemsize
        self._threads, self._follows_limits = threads, workload.follows_limits

    def run(self, operands: Sequence[Any], out: Any, beside_torch: bool = False) -> object:
        *others, dense = operands
        source = dense[0] if type(dense) is tuple else address_of(dense)
        if source % CACHE_LINE:
            threads = min(self._threads, current_limit()) if self._follows_limits else self._threads
            self._pool.copy(_aligned.address, source, self._bytes, threads, beside_torch)
            operands = (*others, _aligned.memory)
        return self._program(operands, out, beside_torch)


class _AlignedMemory(threading.local):
    """One thread's room for such a copy, which all kernels share. Only the part that is used takes memory."""

    def __init__(self) -> None:
        self.memory = aligned_empty((_REALIGN_UP_TO_BYTES,), np.dtype(np.uint8))
        self.address = address_of(self.memory)


_aligned = _AlignedMemory()


def _do_nothing(operands: Sequence[Any], out: Any, beside_torch: bool = False) -> None:
    pass
