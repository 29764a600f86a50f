"""The CPU's implementation of `Backend`."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from autosparse.backends.base import SEARCH_SPACES, Backend, PackedKernel
from autosparse.backends.cpu import building, defaults, effort, modules, segments
from autosparse.backends.cpu.knobs import KNOBS
from autosparse.backends.cpu.layout import CpuLayout, pack_pattern
from autosparse.backends.cpu.partial_config import CpuPartialConfig
from autosparse.backends.cpu.passes import Passes, packing_passes
from autosparse.backends.cpu.plan import CpuPlan
from autosparse.backends.cpu.program import CpuBoundKernel, CpuOpenKernel
from autosparse.backends.cpu.routines import ROUTINES, CpuRoutine
from autosparse.backends.defaults import with_defaults
from autosparse.formats import Format
from autosparse.knobs import Config
from autosparse.matrix.pattern import Pattern
from autosparse.ops import Operator, registry
from autosparse.ops.formulas import Formula
from autosparse.runtime.operands import ArrayType
from autosparse.runtime.pool import Code
from autosparse.runtime.values import Values
from autosparse.schedule.memory import require_memory
from autosparse.schedule.workload import Workload

if TYPE_CHECKING:
    from autosparse.measure.bench import Bench
    from autosparse.measure.locks import DeviceLock

_SMALL_GRAPH = 1 << 18  # entries


class CpuBackend(Backend):
    label, spaces, knobs = "the CPU", SEARCH_SPACES, KNOBS

    partial_config = staticmethod(CpuPartialConfig)
    usual_schedule = staticmethod(defaults.usual_schedule)
    usual_format_knobs = staticmethod(defaults.usual_format_knobs)
    variations = staticmethod(defaults.variations)
    suggestions = staticmethod(defaults.suggestions)
    is_worth_timing = staticmethod(defaults.is_worth_timing)
    break_even = staticmethod(effort.break_even)
    setup_in_calls = staticmethod(effort.setup_in_calls)
    plan = staticmethod(CpuPlan.of)
    reduce_segments = staticmethod(segments.reduce_segments)

    def supports(self, format: Format, formula: Formula) -> bool:
        if formula.moves_entries or formula.is_routine:
            return format.is_plain  # as every tensor is held
        if formula.normalizes_rows:
            return not format.by_columns and format.levels[1] != "singleton"
        return True

    def default(self, workload: Workload) -> Config:
        """Return the default config. It is computed once for all matrices of one size class."""
        known, size = (
            _shared(workload.signature, workload.device, workload.threads),
            defaults.size_class(workload),
        )
        return known.get(size) or known.setdefault(size, with_defaults({}, workload))

    def own_space(self, op: Operator) -> registry.Space:
        return op.space or None

    def reserve(self, lock: DeviceLock, workload: Workload) -> bool:
        return lock.take(workload.threads)

    def bench(self, workload: Workload, seed: int) -> Bench:
        from autosparse.backends.cpu.bench import CpuBench
        from autosparse.backends.cpu.routines.bench import RoutineBench

        bench = RoutineBench if workload.op.formula.is_routine else CpuBench
        return bench(workload, self.default(workload), seed)

    def compile(self, workload: Workload, plan: CpuPlan) -> Code | None:
        """Return the plan's machine code, or None if the result has no features."""
        return modules.load_code(plan.spec) if all(workload.signature.result_features) else None

    def pack(self, workload: Workload, plan: CpuPlan) -> CpuLayout:
        return pack_pattern(workload.pattern, plan.layout_options, packing_passes(workload))

    def build(self, workload: Workload, config: Config) -> PackedKernel:
        default = self.default(workload)
        if not workload.pattern.nnz:
            config = default
        if config == default and not workload.op.formula.fills_cells:  # whose chunks follow the matrix's size
            plan, code = self._compiled_default(workload, default)
            return PackedKernel(workload, plan, code, self.pack(workload, plan))
        require_memory(config, workload)
        plan = self.plan(workload, config)
        if plan.spec.format.pads:  # so that a cache which this fills also has what runs after a NaN
            self._precompile(workload, default)
        return PackedKernel(workload, plan, self.compile(workload, plan), self.pack(workload, plan))

    def bind(self, kernel: PackedKernel, values: Values) -> CpuBoundKernel:
        workload = kernel.workload
        return CpuBoundKernel(kernel, values, lambda: self.build(workload, self.default(workload)))

    def bind_per_call(self, kernel: PackedKernel, values: ArrayType) -> CpuOpenKernel | None:
        spec = kernel.plan.spec
        in_place = kernel.plan.layout_options.keeps_places or not spec.packs_values
        return (
            CpuOpenKernel(kernel)
            if in_place and not spec.coding and spec.values_dtype == spec.operand_dtype
            else None
        )

    def is_compiled(self, workload: Workload, config: Config) -> bool:
        if (workload.pattern.order is None) in _shared(workload.signature, workload.device, config):
            return True
        return not all(workload.signature.result_features) or modules.is_compiled(
            self.plan(workload, config).spec
        )

    def source(self, plan: CpuPlan) -> str:
        from autosparse.runtime import service

        return service.run(building.source_of, plan.spec)

    def export(self, kernel: PackedKernel, values: Values) -> bytes:
        from autosparse.backends.cpu.export import export

        kernels = [kernel]
        if kernel.plan.spec.format.pads:  # plain CSR runs again where padding has met an Inf
            kernels.append(self.build(kernel.workload, self.default(kernel.workload)))
        return export(kernels, values)

    def passes(self, workload: Workload, config: Config) -> Passes:
        threads = config["threads"]
        return Passes(
            partial(modules.load_pass, workload.cpu),
            threads,
            threads * config["chunks"],
            follows_limits=workload.follows_limits,
        )

    def routine(self, workload: Workload, config: Config) -> CpuRoutine:
        return ROUTINES[workload.op.formula.kind](workload, config)

    def _precompile(self, workload: Workload, config: Config) -> None:
        if not self.is_compiled(workload, config):
            modules.object_code(self.plan(workload, config).spec)

    def _compiled_default(self, workload: Workload, default: Config) -> tuple[CpuPlan, Code | None]:
        """A default's plan holds for any size of matrix, so it is made once."""
        known = _shared(workload.signature, workload.device, default)
        if (is_sorted := workload.pattern.order is None) not in known:
            if workload.pattern.nnz < _SMALL_GRAPH and not self.is_compiled(workload, default):
                self._compile_other_defaults(workload)
            plan = self.plan(workload, default)
            known[is_sorted] = plan, self.compile(workload, plan)
        return known[is_sorted]

    def _compile_other_defaults(self, workload: Workload) -> None:
        """Compile the defaults of other sizes too, so that a stream of new graphs waits only once."""
        pattern = workload.pattern
        for order in (None, pattern.indices):  # any array stands for an order: only the plan is made
            other = replace(workload, pattern=Pattern(pattern.shape, pattern.indptr, pattern.indices, order))
            for row_mean in defaults.ROW_MEANS:
                self._precompile(other, with_defaults({}, other, row_mean))


@functools.lru_cache(maxsize=512)
def _shared(*key: Hashable) -> dict:
    """Return the dict in which all workloads with this key keep what they have in common."""
    return {}


BACKEND = CpuBackend()
