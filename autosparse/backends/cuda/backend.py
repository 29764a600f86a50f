"""CUDA's implementation of `Backend`."""

from __future__ import annotations

import numpy as np

from autosparse.backends.base import SEARCH_SPACES, Backend, PackedKernel
from autosparse.backends.cuda import defaults, modules, nvrtc, segments
from autosparse.backends.cuda.bench import GpuBench
from autosparse.backends.cuda.binding import CudaBoundKernel, ResidentLayout, ValuesInPlace
from autosparse.backends.cuda.knobs import KNOBS
from autosparse.backends.cuda.layout import has_single_entries
from autosparse.backends.cuda.partial_config import CudaPartialConfig
from autosparse.backends.cuda.passes import GpuPasses
from autosparse.backends.cuda.plan import CudaPlan
from autosparse.backends.cuda.program import Load
from autosparse.backends.cuda.unpacked import UnpackedCall
from autosparse.backends.defaults import with_defaults
from autosparse.formats import Format
from autosparse.hardware import driver
from autosparse.hardware.threads import allowed_threads
from autosparse.knobs import Config
from autosparse.measure.locks import DeviceLock
from autosparse.ops.formulas import Formula
from autosparse.runtime.gpu_arrays import GpuArray
from autosparse.runtime.operands import ArrayType, Operands
from autosparse.runtime.values import Values
from autosparse.schedule.workload import Workload


class CudaBackend(Backend):
    label, spaces, knobs = "a GPU", SEARCH_SPACES / "cuda", KNOBS

    partial_config = staticmethod(CudaPartialConfig)
    usual_schedule = staticmethod(defaults.usual_schedule)
    usual_format_knobs = staticmethod(defaults.usual_format_knobs)
    variations = staticmethod(defaults.variations)
    suggestions = staticmethod(defaults.suggestions)
    plan = staticmethod(CudaPlan.of)
    reduce_segments = staticmethod(segments.reduce_segments)

    def supports(self, format: Format, formula: Formula) -> bool:
        if format.shape.window or format.shape.can_mirror or format.follows_row_groups:
            return False
        if formula.moves_entries or formula.fills_cells:
            return format.is_plain
        if formula.normalizes_rows:
            return has_single_entries(format)
        return format.whole_rows  # any other would need atomics, whose sums differ from run to run

    def default(self, workload: Workload) -> Config:
        return with_defaults({}, workload)

    def reserve(self, lock: DeviceLock, workload: Workload) -> bool:
        nvrtc.require()
        return lock.take(1, driver.context(workload.gpu.ordinal).bus_id)

    def bench(self, workload: Workload, seed: int) -> GpuBench:
        return GpuBench(workload, self.default(workload), seed, modules.load_binary)

    def builds_at_once(self) -> int:
        """Return the cores, since building a candidate takes far longer than timing it."""
        return allowed_threads()

    def compile(self, workload: Workload, plan: CudaPlan) -> Load:
        """Return a loader, since the variant that a call needs depends on the alignment of its arrays."""
        return modules.load_binary

    def pack(self, workload: Workload, plan: CudaPlan) -> ResidentLayout:
        return ResidentLayout(workload, plan)

    def bind(self, kernel: PackedKernel, values: Values) -> CudaBoundKernel:
        return CudaBoundKernel(kernel, values)

    def bind_per_call(self, kernel: PackedKernel, values: ArrayType) -> ValuesInPlace | None:
        """Take values that are on the GPU. Any others have to be copied there, and are packed on the way."""
        return ValuesInPlace(kernel) if issubclass(values.cls, GpuArray) else None

    def prepare_unpacked(
        self, workload: Workload, choices: Config | None, operands: Operands, dtype: np.dtype
    ) -> UnpackedCall:
        return UnpackedCall(workload, choices, operands, dtype)

    def source(self, plan: CudaPlan) -> str:
        return modules.source_of(plan.spec)

    def passes(self, workload: Workload, config: Config) -> GpuPasses:
        return GpuPasses(modules.load_binary, workload.gpu)


BACKEND = CudaBackend()
