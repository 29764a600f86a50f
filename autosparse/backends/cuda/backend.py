"""CUDA's implementation of `Backend`."""

from __future__ import annotations

from autosparse.backends.base import SEARCH_SPACES, Backend, PackedKernel
from autosparse.backends.cuda import defaults, modules, nvcc, segments
from autosparse.backends.cuda.bench import GpuBench
from autosparse.backends.cuda.knobs import KNOBS
from autosparse.backends.cuda.layout import has_single_entries
from autosparse.backends.cuda.partial_config import CudaPartialConfig
from autosparse.backends.cuda.passes import GpuPasses
from autosparse.backends.cuda.plan import CudaPlan
from autosparse.backends.cuda.program import CudaBoundKernel, Load, ResidentLayout
from autosparse.backends.defaults import with_defaults
from autosparse.formats import Format
from autosparse.hardware import driver
from autosparse.hardware.threads import allowed_threads
from autosparse.knobs import Config
from autosparse.measure.locks import DeviceLock
from autosparse.ops.formulas import Formula
from autosparse.runtime.values import Values
from autosparse.schedule.workload import Workload


class CudaBackend(Backend):
    label, spaces, knobs = "a GPU", SEARCH_SPACES / "cuda", KNOBS

    partial_config = staticmethod(CudaPartialConfig)
    usual_schedule = staticmethod(defaults.usual_schedule)
    usual_format_knobs = staticmethod(defaults.usual_format_knobs)
    variations = staticmethod(defaults.variations)
    plan = staticmethod(CudaPlan.of)
    reduce_segments = staticmethod(segments.reduce_segments)

    def supports(self, format: Format, formula: Formula) -> bool:
        if format.shape.window or format.follows_row_groups:
            return False
        if formula.moves_entries or formula.fills_cells:
            return format.is_plain
        if formula.normalizes_rows:
            return has_single_entries(format)
        return format.whole_rows  # any other would need atomics, whose sums differ from run to run

    def default(self, workload: Workload) -> Config:
        return with_defaults({}, workload)

    def reserve(self, lock: DeviceLock, workload: Workload) -> bool:
        nvcc.find()
        return lock.take(1, driver.context(workload.gpu.ordinal).address)

    def bench(self, workload: Workload, seed: int) -> GpuBench:
        return GpuBench(workload, self.default(workload), seed, modules.load_task)

    def builds_at_once(self) -> int:
        """nvcc takes seconds, so candidates are built side by side."""
        return allowed_threads()

    def compile(self, workload: Workload, plan: CudaPlan) -> Load:
        """Which variant a call needs depends on its arrays' alignment, so each is built at its first call."""
        nvcc.find()
        return modules.load_task

    def pack(self, workload: Workload, plan: CudaPlan) -> ResidentLayout:
        return ResidentLayout(workload, plan)

    def bind(self, kernel: PackedKernel, values: Values) -> CudaBoundKernel:
        return CudaBoundKernel(kernel, values)

    def source(self, plan: CudaPlan) -> str:
        return modules.source_of(plan.spec)

    def passes(self, workload: Workload, config: Config) -> GpuPasses:
        return GpuPasses(modules.load_task, workload.gpu)


BACKEND = CudaBackend()
