"""A packed CPU kernel, joined to the matrix's values and then to its operands' shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from autosparse.backends.base import PackedKernel
from autosparse.backends.cpu.arguments import arguments_for, shape_numbers, task_count
from autosparse.backends.cpu.realigning import realigning
from autosparse.backends.cpu.scaled import ScaledProgram
from autosparse.backends.cpu.sweeping import bytes_to_sweep
from autosparse.backends.cpu.values import pack_values, scales_of
from autosparse.concurrency.lazy import cached_property
from autosparse.dtypes import numpy_dtype
from autosparse.errors import InputTypeError
from autosparse.ops.formulas import Shape
from autosparse.ops.terms import VALUE
from autosparse.runtime.call import Call, host_call
from autosparse.runtime.launch import Launch, Program
from autosparse.runtime.operands import Operands
from autosparse.runtime.pool import Code
from autosparse.runtime.values import Values


class CpuBoundKernel:
    def __init__(self, kernel: PackedKernel, values: Values, plain: Callable[[], PackedKernel]) -> None:
        """`plain` builds the default kernel, for the rare call in which padding meets an Inf or a NaN."""
        self.kernel, self._values, self._plain = kernel, values, plain
        self.written_dtype = numpy_dtype(kernel.plan.spec.result_dtype)
        self._scales = scales_of(kernel, values)
        self._read_values = pack_values(kernel, Values() if self._scales else values)

    @cached_property
    def packed_values(self) -> dict[str, np.ndarray]:
        """The kernel's arguments that hold the values, with any scales multiplied in."""
        return pack_values(self.kernel, self._values) if self._scales else self._read_values

    def prepare(self, operands: Operands, dtype: np.dtype) -> Call:
        if operands.target != "cpu":
            raise InputTypeError(
                "this kernel is for the CPU, got arrays on a GPU: compile it with target='cuda'"
            )

        def exact() -> Program:
            return CpuBoundKernel(self._plain(), self._values, self._plain).program(operands.shapes)

        program = self.program(operands.shapes) if math.prod(operands.result_shape) else _do_nothing
        dtypes = self.kernel.workload.dtype, self.written_dtype, dtype
        return host_call(program, exact, operands.types, operands.result_shape, dtypes, operands.in_torch)

    def program(self, shapes: Mapping[str, Shape]) -> Program:
        """Return the program for operands of these shapes."""
        kernel = self.kernel
        program = program_for(kernel, shapes, self._read_values)
        if self._scales:
            return ScaledProgram(program, self._scales, kernel.workload, kernel.plan.config["threads"]).run
        return program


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

    def launch(code: Code, arguments: list[Any]) -> Program:
        return Launch(code, tasks, threads, arguments, layout.spare_rows, workload.follows_limits).run

    if size := bytes_to_sweep(kernel):
        code = kernel.code
        return launch(Code(code.pool, code.pool.swept, code.merge), [code.task, size, *fixed])
    return realigning(kernel, fixed, launch) if plan.may_realign else launch(kernel.code, fixed)


def _do_nothing(operands: Sequence[Any], out: Any, beside_torch: bool = False) -> None:
    pass
