"""Verifying and timing a routine's candidates, against SciPy."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from autosparse.backends.cpu.routines.spgemm import Multiplier
from autosparse.concurrency.lazy import cached_property
from autosparse.knobs import Config
from autosparse.measure.bench import Bench
from autosparse.measure.checks import WrongAnswer
from autosparse.schedule.workload import Workload


class ProductCheck:
    """Small positive whole values for both matrices. Their sums are exact, and SciPy drops none as zero."""

    def __init__(self, workload: Workload, seed: int) -> None:
        rng, self.patterns = np.random.default_rng(seed), (workload.pattern, workload.second_pattern)
        self.values = [rng.integers(1, 4, pattern.nnz).astype(workload.dtype) for pattern in self.patterns]
        if workload.dtype.kind == "c":
            self.values = [values * (2 + 1j) for values in self.values]
        a, b = (pattern.to_scipy(values) for pattern, values in zip(self.patterns, self.values, strict=True))
        self.in_scipy = lambda: a @ b

    @cached_property
    def _expected(self) -> list[np.ndarray]:
        """SciPy's product, which is made only after a candidate has shown that memory can hold it."""
        (product := self.in_scipy()).sort_indices()
        return [product.indptr, product.indices, product.data]

    def verified(self, workload: Workload, config: Config) -> Callable[[], object]:
        (a, b), (a_values, b_values) = self.patterns, self.values
        multiplier = Multiplier(workload, config)
        call = partial(multiplier.multiply, a, a_values, b, b_values)
        c, values, _ = call()
        again = multiplier.multiply_into(c, a, a_values, b, b_values, in_torch=False)
        if not all(map(np.array_equal, (c.indptr, c.indices, values, again), [*self._expected, values])):
            raise WrongAnswer("the product differs from SciPy's")
        return call


_CHECKS = {"spgemm": ProductCheck}


class RoutineBench(Bench):
    def make_check(self, seed: int) -> ProductCheck:
        return _CHECKS[self.workload.op.formula.kind](self.workload, seed)

    def verified(self, config: Config) -> Callable[[], object]:
        return self.check.verified(self.workload, config)

    def peers(self) -> list[tuple[str, Callable[[], object]]]:
        return [("scipy", self.check.in_scipy)]
