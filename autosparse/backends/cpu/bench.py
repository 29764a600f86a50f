"""Verifying and timing candidates on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from autosparse.backends import backend_for
from autosparse.backends.cpu.program import CpuBoundKernel
from autosparse.concurrency.lazy import cached_property
from autosparse.knobs import Config
from autosparse.measure.bench import Bench
from autosparse.measure.reference import scipy_product
from autosparse.measure.timing import sample
from autosparse.runtime.values import Values


class CpuBench(Bench):
    def verified(self, config: Config) -> Callable[[], object]:
        call = self.candidate(config, self.check.values)
        self.check.verify(call)
        return call

    def candidate(self, config: Config, values: np.ndarray) -> Callable[[], object]:
        """Return a call of the config's kernel on the check's operands."""
        workload, check, backend = self.workload, self.check, backend_for(self.workload.device)
        if workload.op.formula.moves_entries:
            return partial(check.sample.run, backend.passes(workload, config), workload.pattern, values)
        kernel = backend.build(workload, config)
        bound = CpuBoundKernel(kernel, Values(values), lambda: kernel)
        program = bound.program(workload.operand_shapes)
        if bound.written_dtype == workload.precision.result:
            return partial(program, check.operands, check.out)
        written = np.empty(workload.result_shape, bound.written_dtype)

        def run_and_round() -> None:
            program(check.operands, written)
            check.out.view(workload.precision.result)[...] = written

        return run_and_round

    def peers(self) -> list[tuple[str, Callable[[], object]]]:
        scipy = scipy_product(self.workload, self.check.arrays)
        return [("scipy", scipy)] if scipy else []

    def sample(self, call: Callable[[], object]) -> float:
        """Time SpMV as a solver meets it. Its vector has just been written, so only one core has it."""
        if not self.workload.signature.vector_operand:
            return sample(call)
        return sample(call, before=partial(np.copyto, self.check.operands[0], self._vector))

    @cached_property
    def _vector(self) -> np.ndarray:
        return self.check.operands[0].copy()
