"""A CUDA kernel joined to a packed matrix, which stays on the GPU."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_void_p
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from autosparse.backends.base import PackedKernel
from autosparse.backends.cuda.call import GpuCall
from autosparse.backends.cuda.layout import pack_pattern
from autosparse.backends.cuda.plan import CudaPlan, CudaSpec, SourceSpec, iteration_of
from autosparse.errors import DeviceError
from autosparse.formats.base import fill_slots
from autosparse.hardware import driver
from autosparse.ops.formulas import Shape
from autosparse.ops.iteration import IterationSpace
from autosparse.ops.terms import VALUE
from autosparse.runtime import shutdown
from autosparse.runtime.gpu_arrays import GpuArray, LibraryArray, OwnArray
from autosparse.runtime.operands import Operands
from autosparse.runtime.values import Values
from autosparse.schedule.memory import require_memory
from autosparse.schedule.workload import Workload

Load = Callable[[SourceSpec], Any]  # gives a source's host function: built here, or taken from a bundle


@shutdown.calls_kernels
def launch(task: Any, home: GpuArray, *arguments: Any) -> None:
    """On the GPU and the current stream of `home`, without waiting. Arrays go as their addresses."""
    import tvm_ffi

    if shutdown.exiting_thread:
        shutdown.park()
    addresses = [c_void_p(a.address) if isinstance(a, GpuArray) else a for a in arguments]
    with (
        driver.context(home.device),
        tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", home.device), home.stream),
    ):
        try:
            task(*addresses)
        except RuntimeError as error:
            raise DeviceError(f"a kernel failed on cuda:{home.device}: {error}") from None


@dataclass(frozen=True)
class CudaProgram:
    """`arrays` lacks the spare one, which is each call's own so that streams share nothing."""

    task: Any
    spec: CudaSpec
    sizes: tuple[int, ...]
    iteration: IterationSpace
    arrays: Mapping[str, GpuArray]
    spare_lines: int = 0

    def new_spare(self, home: GpuArray) -> list[GpuArray]:
        if not self.spec.merges:
            return []
        line = self.spec.parts(self.iteration.extents) * self.spec.totals * self.spec.feature_lanes
        return [home.empty((self.spare_lines * line,), np.dtype(self.spec.accumulator))]

    def run(self, operands: Sequence[GpuArray], out: GpuArray, spare: Sequence[GpuArray]) -> None:
        if out.nbytes:
            numbers = self.iteration.numbers() if self.spec.is_open else ()
            arrays = [self.arrays[name] for name in self.spec.arrays if name != "spare"]
            launch(self.task, out, *self.sizes, *numbers, *arrays, *spare, *operands, out)


class ResidentLayout:
    """A packed pattern, each of whose arrays goes to the GPU once, when a kernel first needs it."""

    def __init__(self, workload: Workload, plan: CudaPlan) -> None:
        require_memory(plan.config, workload)
        self.on_host = pack_pattern(workload.pattern, plan.layout_options)
        self.home = OwnArray(workload.gpu.ordinal)
        self._tables = vars(self.on_host) | {"indptr": workload.pattern.indptr}
        self._uploaded: dict[str, GpuArray] = {}

    def arrays_for(self, spec: CudaSpec) -> dict[str, GpuArray]:
        for name in (spec.arrays.keys() & self._tables.keys()) - self._uploaded.keys():
            self._uploaded[name] = self.home.upload(self._tables[name])
        return dict(self._uploaded)


class CudaBoundKernel:
    """Its packed kernel's `code` is a `Load`, since the variant that a call needs depends on its arrays."""

    def __init__(self, kernel: PackedKernel, values: Values) -> None:
        self._kernel, self._given = kernel, values

    @cached_property
    def values(self) -> GpuArray | None:
        """The values as the kernel reads them. Those that are on the GPU already are read in place."""
        workload, layout, dtype = (
            self._kernel.workload,
            self._kernel.layout,
            self._kernel.workload.precision.values,
        )
        if not workload.op.reads_values:
            return None
        if isinstance(array := self._given.array, GpuArray):
            return array.converted(dtype)
        entries = layout.on_host.entries if workload.signature.packs_values else None
        return layout.home.upload(
            fill_slots(entries, self._given.on_host(workload.pattern.nnz, dtype), dtype)
        )

    def prepare(self, operands: Operands, dtype: np.dtype) -> GpuCall:
        program = functools.cache(functools.partial(self.program, operands.shapes))
        return GpuCall(program, self._kernel.workload, self.values, operands, dtype)

    def program(self, shapes: Mapping[str, Shape], *, aligned: bool = True) -> CudaProgram:
        kernel, workload, layout = self._kernel, self._kernel.workload, self._kernel.layout.on_host
        packs_values = not isinstance(self.values, LibraryArray)
        spec = CudaPlan.of(workload, kernel.plan.config, aligned=aligned, packs_values=packs_values).spec
        arrays = kernel.layout.arrays_for(spec) | ({} if self.values is None else {VALUE.name: self.values})
        sizes = *workload.pattern.shape, layout.unit_count, len(layout.shares) - 1, len(layout.merges)
        task = kernel.code(spec) if all(workload.signature.result_features) else None
        return CudaProgram(task, spec, sizes, iteration_of(workload, shapes), arrays, layout.spare_lines)
