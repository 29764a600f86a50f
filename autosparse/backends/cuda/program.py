"""A CUDA kernel joined to a packed matrix, which stays on the GPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from ctypes import c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np

from autosparse.backends.cpu.layout import fill
from autosparse.backends.cuda.layout import CudaLayout, pack_pattern
from autosparse.backends.cuda.plan import CudaPlan, CudaSpec, SourceSpec, iteration_of
from autosparse.errors import DeviceError
from autosparse.hardware import driver
from autosparse.knobs import Config
from autosparse.ops.formulas import Shape
from autosparse.ops.iteration import IterationSpace
from autosparse.ops.terms import VALUE
from autosparse.runtime import shutdown
from autosparse.runtime.gpu_arrays import GpuArray, LibraryArray, OwnArray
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
        return [home.empty((self.spare_lines * line,), np.dtype(self.spec.arithmetic))]

    def run(self, operands: Sequence[GpuArray], out: GpuArray, spare: Sequence[GpuArray]) -> None:
        if out.nbytes:
            numbers = self.iteration.numbers() if self.spec.is_open else ()
            arrays = [self.arrays[name] for name in self.spec.arrays if name != "spare"]
            launch(self.task, out, *self.sizes, *numbers, *arrays, *spare, *operands, out)


class Packed:
    """A pattern as a config has it. Each of its arrays goes to the GPU once, when a kernel first needs it."""

    def __init__(self, load: Load, workload: Workload, config: Config) -> None:
        require_memory(config, workload)
        self._load, self.workload, self.config = load, workload, config
        self._pieces: CudaLayout = pack_pattern(
            workload.pattern, CudaPlan.of(workload, config).layout_options
        )
        self._home = OwnArray(workload.gpu.ordinal)
        self._arrays: dict[str, GpuArray] = {}

    def on_gpu(self, values: GpuArray | np.ndarray | None) -> GpuArray | None:
        """The values as this config's kernels read them. None stands for ones."""
        workload = self.workload
        if not workload.op.reads_values:
            return None
        if isinstance(values, GpuArray):
            return values.converted(workload.dtype)
        values = np.ones(workload.pattern.nnz, workload.dtype) if values is None else values
        entries = self._pieces.entries if workload.signature.packs_values else None
        return self._home.upload(fill(entries, values, workload.dtype))

    def program(
        self, shapes: Mapping[str, Shape], values: GpuArray | None, *, aligned: bool = True
    ) -> CudaProgram:
        workload, pieces = self.workload, self._pieces
        spec = CudaPlan.of(
            workload, self.config, aligned=aligned, packs_values=not isinstance(values, LibraryArray)
        ).spec
        tables = vars(pieces) | {"indptr": workload.pattern.indptr}
        for name in (spec.arrays.keys() & tables.keys()) - self._arrays.keys():
            self._arrays[name] = self._home.upload(tables[name])
        arrays = self._arrays | ({} if values is None else {VALUE.name: values})
        sizes = *workload.pattern.shape, pieces.unit_count, len(pieces.shares) - 1, len(pieces.merges)
        task = self._load(spec) if all(workload.signature.result_features) else None
        return CudaProgram(task, spec, sizes, iteration_of(workload, shapes), arrays, pieces.spare_lines)
