"""Verifying and timing a routine's candidates, against SciPy."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import spsolve_triangular

from autosparse.backends.cpu.routines.spgemm import Multiplier
from autosparse.backends.cpu.routines.triangular import Solver
from autosparse.concurrency.lazy import cached_property
from autosparse.knobs import Config
from autosparse.measure.bench import Bench
from autosparse.measure.checks import WrongAnswer
from autosparse.runtime.arrays import aligned_empty, for_kernel
from autosparse.schedule.workload import Workload

_ROUNDINGS = 16  # a solution may be off by this many rounding errors, times the root of the longest row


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


class SolveCheck:
    """Values whose diagonal dominates, so that errors of rounding do not grow from row to row."""

    def __init__(self, workload: Workload, seed: int) -> None:
        rng, pattern, params = np.random.default_rng(seed), workload.pattern, workload.op.params
        rows = np.repeat(np.arange(pattern.shape[0]), pattern.row_lengths)
        sizes = np.where(rows == pattern.indices, 4, 1 / pattern.row_lengths[rows])
        self._values = (rng.uniform(0.25, 0.5, pattern.nnz) * sizes).astype(workload.dtype)
        self._b = for_kernel(rng.uniform(-1, 1, workload.result_shape), workload.dtype)
        self._x = aligned_empty(workload.result_shape, workload.dtype)
        if workload.dtype.kind == "c":
            self._values *= 0.8 + 0.6j
        triangle = (sp.tril if params["lower"] else sp.triu)(pattern.to_scipy(self._values), format="csr")
        self.in_scipy = partial(spsolve_triangular, triangle, self._b, **params)

    @cached_property
    def _expected(self) -> np.ndarray:
        return self.in_scipy() if self._b.size else self._b

    def verified(self, workload: Workload, config: Config) -> Callable[[], object]:
        solver = Solver(workload, config)
        call = partial(solver.program(solver.pack(self._values), self._b.shape), [self._b], self._x)
        self._x.fill(np.nan)
        call()
        error = _ROUNDINGS * np.finfo(workload.dtype).eps * math.sqrt(workload.pattern.longest_row + 1)
        if not np.allclose(self._x, self._expected, error, error):
            raise WrongAnswer("the solution differs from SciPy's")
        return call


_CHECKS = {"spgemm": ProductCheck, "solve_triangular": SolveCheck}


class RoutineBench(Bench):
    def make_check(self, seed: int) -> object:
        return _CHECKS[self.workload.op.formula.kind](self.workload, seed)

    def verified(self, config: Config) -> Callable[[], object]:
        return self.check.verified(self.workload, config)

    def peers(self) -> list[tuple[str, Callable[[], object]]]:
        return [("scipy", self.check.in_scipy)]
