"""Running a pass over vectors on the pool's threads, perhaps fused into a product."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from autosparse.backends.codegen.cache import compiled, compiling
from autosparse.backends.cpu import building
from autosparse.backends.cpu.arguments import arguments_for, task_count
from autosparse.backends.cpu.modules import load_pool
from autosparse.backends.cpu.plan import CpuSpec
from autosparse.backends.cpu.program import CpuBoundKernel
from autosparse.formats.orders import REORDERINGS
from autosparse.hardware.devices import Cpu, host_cpu
from autosparse.matrix.scales import SCALED
from autosparse.ops.vector_pass import VectorPass
from autosparse.runtime.arrays import CACHE_LINE, aligned_empty
from autosparse.runtime.ffi import Module
from autosparse.runtime.launch import Launch
from autosparse.runtime.pool import Code

SUMS_PER_TASK = CACHE_LINE // 8  # so that no two tasks write to one line

_ELEMENTS_PER_THREAD = 4096  # at least, to repay bringing it in
_TASKS_PER_THREAD = 4
_WHOLE_LINES = 64  # elements, of which a task has a multiple, so that its vectors are aligned

_loaded: dict[str, Code] = {}


@dataclass(frozen=True)
class VectorPassSpec:
    """A kernel that takes the tasks' bounds, `own_vectors`, the numbers and the sums.

    With a `product`, that kernel's arguments replace the bounds. `shared` names its operand and its result.
    """

    formula: VectorPass
    dtype: str
    device: Cpu
    product: CpuSpec | None = None
    shared: tuple[str, ...] = ()

    @property
    def lanes(self) -> int:
        return self.device.vector_bits // 8 // np.dtype(self.dtype).itemsize

    @property
    def own_vectors(self) -> list[str]:
        return [name for name in self.formula.vectors if name not in self.shared]


class BoundPass:
    """A formula on fixed vectors. Its sums are added in a fixed order, so they repeat."""

    def __init__(
        self, formula: VectorPass, values: Mapping[str, Any], threads: int, product: Product | None = None
    ) -> None:
        """`values` has the vectors, and the numbers that are not given with each call."""
        some_vector = values[formula.vectors[0]]
        length, dtype = len(some_vector), some_vector.dtype
        self._unfused = None if product is None or product.can_fuse else product.program(values)
        if product and product.can_fuse:
            spec = VectorPassSpec(formula, dtype.name, host_cpu(), product.spec, product.names)
            first, tasks = product.arguments(values), product.tasks
            threads = product.kernel.plan.config["threads"]
        else:
            spec = VectorPassSpec(formula, dtype.name, host_cpu())
            tasks = max(1, min(length // _ELEMENTS_PER_THREAD, threads * _TASKS_PER_THREAD))
            share = length // tasks // _WHOLE_LINES * _WHOLE_LINES
            first = [np.append(np.arange(tasks) * share, length)]
        self._numbers = np.array([values.get(name, 0) for name in formula.numbers] or [0], dtype)
        self._sums = aligned_empty((tasks, SUMS_PER_TASK), np.dtype(np.float64))
        self._used_sums = self._sums[:, : len(formula.sums)]
        arguments = [*first, *(values[name] for name in spec.own_vectors), self._numbers]
        self._launch = Launch(_load(spec), tasks, threads, arguments, follows_limits=True)

    def __call__(self, *numbers: float) -> np.ndarray:
        for n, number in enumerate(numbers):
            self._numbers[n] = number
        if self._unfused:
            self._unfused()
        self._launch.run((), self._sums)
        return np.add.reduce(self._used_sums)


class Product:
    """A product of one named vector into another, which runs before a pass.

    It is not run again where padding has met an Inf, since a solver's sums are then NaN in any case.
    """

    def __init__(self, bound: CpuBoundKernel, operand: str, result: str) -> None:
        self._bound, self.kernel, self.names = bound, bound.kernel, (operand, result)
        plan = self.kernel.plan
        self.spec = replace(plan.spec, stream=False)  # the pass reads the result at once
        keeps_rows = not plan.spec.spare_rows and plan.layout_options.order not in REORDERINGS
        self.can_fuse = keeps_rows and plan.config.get("coding") != SCALED
        self.tasks = task_count(plan, self.kernel.layout, ())

    def arguments(self, vectors: Mapping[str, Any]) -> list[Any]:
        kernel = self.kernel
        own = arguments_for(kernel.workload, kernel.plan, kernel.layout, self._bound.packed_values, ())
        return [*own.values(), *(vectors[name] for name in self.names)]

    def program(self, vectors: Mapping[str, Any]) -> Any:
        operand, result = (vectors[name] for name in self.names)
        program = self._bound.program(self.kernel.workload.operand_shapes)
        return lambda: program([operand], result)


def _load(spec: VectorPassSpec) -> Code:
    if (key := repr(spec)) not in _loaded:
        code = compiled(key, f"a solver's {spec.dtype} pass", _object_code, spec)
        _loaded[key] = Code(load_pool(), Module.from_object_code(code)["task"])
    return _loaded[key]


def _object_code(spec: VectorPassSpec) -> bytes:
    with compiling:
        from autosparse.backends.cpu.codegen import vector_pass

        return building.code_of(vector_pass.generate(spec), spec.device)
