"""A packed pattern on the GPU, and a set of values bound to it."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from autosparse.backends.base import PackedKernel
from autosparse.backends.cuda.call import GpuCall
from autosparse.backends.cuda.layout import pack_pattern
from autosparse.backends.cuda.plan import CudaPlan, CudaSpec, iteration_of
from autosparse.backends.cuda.program import CudaProgram, ResidentArray, Sizes
from autosparse.formats.base import fill_slots
from autosparse.ops.formulas import Shape
from autosparse.ops.terms import VALUE
from autosparse.runtime.call import Call
from autosparse.runtime.gpu_arrays import GpuArray
from autosparse.runtime.operands import ArrayType, Operands
from autosparse.runtime.values import Values
from autosparse.schedule.memory import require_memory
from autosparse.schedule.workload import Workload


class ResidentLayout:
    """A packed pattern, each of whose arrays goes to the GPU once, when a kernel first needs it."""

    def __init__(self, workload: Workload, plan: CudaPlan) -> None:
        require_memory(plan.config, workload)
        self.on_host = layout = pack_pattern(workload.pattern, plan.layout_options)
        counts = layout.item_count, len(layout.merges), layout.scratch_lines, layout.shared_items
        self.sizes = Sizes(*workload.pattern.shape, *counts)
        self._tables = vars(layout) | {"indptr": workload.pattern.indptr}
        self._uploaded: dict[str, ResidentArray] = {}

    def copy(self) -> ResidentLayout:
        """Return the same layout with its own arrays on the GPU."""
        other = copy.copy(self)
        other._uploaded = {}
        return other

    def arrays_for(self, spec: CudaSpec, like: GpuArray) -> dict[str, ResidentArray]:
        names = spec.arrays.keys() & self._tables.keys()
        for name in names - self._uploaded.keys():
            self._uploaded[name] = ResidentArray(self._tables[name], like)
        return {name: self._uploaded[name] for name in names}


class CudaBoundKernel:
    """A kernel with its values. Those on the host are packed, and those on the GPU are read in place."""

    def __init__(self, kernel: PackedKernel, values: Values) -> None:
        self._kernel, self._values = kernel, values
        self._packed_values: ResidentArray | None = None

    def prepare(self, operands: Operands, dtype: np.dtype) -> Call:
        workload = self._kernel.workload
        if workload.op.reads_values and isinstance(array := self._values.array, GpuArray):
            values = array.converted(workload.precision.values)
            values_type = ArrayType(type(values), values.shape, values.dtype, self._values.target)
            inputs = replace(operands, types={VALUE.label: values_type, **operands.types})
            return _CallWithValues(ValuesInPlace(self._kernel).prepare(inputs, dtype), values.owner)
        return GpuCall(partial(self.program, operands.shapes), workload, operands, dtype)

    def program(self, shapes: Mapping[str, Shape], like: GpuArray, aligned: bool = True) -> CudaProgram:
        """Return a program that holds the values, which are on the host, among its resident arrays."""
        kernel, workload = self._kernel, self._kernel.workload
        spec = CudaPlan.of(workload, kernel.plan.config, aligned=aligned).spec
        arrays = kernel.layout.arrays_for(spec, like)
        if workload.op.reads_values:
            self._packed_values = self._packed_values or ResidentArray(self._pack_values(), like)
            arrays[VALUE.name] = self._packed_values
        iteration = iteration_of(workload, shapes)
        return CudaProgram(kernel.code, spec, like.device, kernel.layout.sizes, iteration, arrays)

    def _pack_values(self) -> np.ndarray:
        workload, dtype = self._kernel.workload, self._kernel.workload.precision.values
        entries = self._kernel.layout.on_host.entries if workload.signature.packs_values else None
        return fill_slots(entries, self._values.on_host(workload.pattern.nnz, dtype), dtype)


class ValuesInPlace:
    """A kernel whose first input is its values, on the GPU and in the caller's order."""

    def __init__(self, kernel: PackedKernel) -> None:
        self._kernel = kernel

    def prepare(self, operands: Operands, dtype: np.dtype) -> Call:
        return GpuCall(partial(self._program, operands.shapes), self._kernel.workload, operands, dtype)

    def _program(self, shapes: Mapping[str, Shape], like: GpuArray, aligned: bool) -> CudaProgram:
        kernel, workload = self._kernel, self._kernel.workload
        spec = CudaPlan.of(workload, kernel.plan.config, aligned=aligned, packs_values=False).spec
        arrays, iteration = kernel.layout.arrays_for(spec, like), iteration_of(workload, shapes)
        return CudaProgram(kernel.code, spec, like.device, kernel.layout.sizes, iteration, arrays)


class _CallWithValues:
    def __init__(self, call: Call, values: Any) -> None:
        self._call, self._values = call, values

    def run(self, operands: Sequence[Any], out: Any) -> Any:
        return self._call.run((self._values, *operands), out)
