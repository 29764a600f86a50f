"""Checks and times a GPU's candidates, for a search on this machine and for a bundle alike."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle

import numpy as np

from autosparse.backends.base import PackedKernel
from autosparse.backends.cuda import cusparse
from autosparse.backends.cuda.binding import CudaBoundKernel, ResidentLayout
from autosparse.backends.cuda.passes import GpuPasses
from autosparse.backends.cuda.plan import CudaPlan
from autosparse.backends.cuda.program import Load
from autosparse.concurrency.lazy import cached_property
from autosparse.errors import DeviceError
from autosparse.hardware import driver
from autosparse.knobs import Config
from autosparse.matrix.integers import ceil_div
from autosparse.measure.bench import Bench
from autosparse.measure.result import Result
from autosparse.runtime.gpu_arrays import DriverArray
from autosparse.runtime.values import Values
from autosparse.schedule.workload import Workload

_CALLS, _LONG_CALL = 8, 0.001  # in a sample, unless one takes so many seconds
_HEAD_STARTS = (8, 32, 128)  # clears of four times the L2 cache, tried until the host keeps ahead
_PEER_TOLERANCE = 0.02  # of the norm: enough for half precision, and far too little for a wrong call


class GpuBench(Bench):
    """The device's clock times the calls. Each finds its matrix, operands and result outside the L2 cache."""

    timing_share = 0.25

    def __init__(self, workload: Workload, default: Config, seed: int, load: Load) -> None:
        self._load, self._context = load, driver.context(workload.gpu.ordinal)
        self._like = DriverArray(workload.gpu.ordinal)
        super().__init__(workload, default, seed)

    def prebuild(self, configs: list[Config]) -> None:
        """Compile them all at once. A source that fails is left to fail again in its trial."""
        with ThreadPoolExecutor(len(configs)) as pool:
            for spec in {CudaPlan.of(self.workload, config).spec for config in configs}:
                pool.submit(self._load, spec)

    def check_only(self, config: Config) -> Result:
        """Verify a config without timing it."""
        return self._attempt(partial(self.verified, config))  # type: ignore[arg-type]

    def verified(self, config: Config) -> Callable[[], object]:
        workload, check = self.workload, self.check
        if workload.op.formula.moves_entries:
            passes = GpuPasses(self._load, workload.gpu)
            check.verify(call := partial(check.sample.run, passes, workload.pattern, check.values))
            return call
        if not check.out.size:
            return lambda: None
        plan = CudaPlan.of(workload, config)
        layout = ResidentLayout(workload, plan)
        calls = [self._call_on(plan, layout.copy(), operands, out) for operands, out in self._buffers]
        _, out = self._buffers[0]

        def there_and_back() -> None:
            self._context.fill(out.address, out.nbytes, 0xFF)  # NaN
            calls[0]()
            check.out[...] = out.to_numpy()

        check.verify(there_and_back)
        return _in_rotation(calls)

    def peers(self) -> list[tuple[str, Callable[[], object]]]:
        """Return each algorithm of cuSPARSE that runs here, and gives the right result."""
        workload, arrays = self.workload, self.check.arrays
        if not (algorithms := cusparse.algorithms_for(workload, arrays)):
            return []
        problems = [cusparse.Problem(workload, arrays) for _ in range(self._copies)]
        peers: list[tuple[str, Callable[[], object]]] = []
        for algorithm in algorithms:
            try:
                calls = [cusparse.CusparseCall(algorithm, problem) for problem in problems]
                problems[0].out.write(np.zeros(workload.result_shape, workload.dtype))
                calls[0]()
            except DeviceError:  # not every algorithm takes every dtype
                continue
            if _is_close(problems[0].result(), self.check.expected):
                peers.append(("cusparse", _in_rotation(calls)))
        return peers

    def sample(self, call: Callable[[], object]) -> float:
        """Time some calls. Clearing a large buffer first empties the cache, and lets the host get ahead."""
        self._evict(1)
        if (first := self._context.time(call)[0]) > _LONG_CALL:
            return first
        for clears in _HEAD_STARTS:
            self._evict(clears)
            seconds, host_was_ahead = self._context.time(lambda: [call() for _ in range(_CALLS)])
            if host_was_ahead:
                break
        return seconds / _CALLS

    @cached_property
    def _copies(self) -> int:
        """Enough copies of the data that a sample uses each once, or that the others evict it."""
        workload = self.workload
        dense = sum(map(math.prod, [*workload.operand_shapes.values(), workload.result_shape]))
        nbytes = (dense + workload.pattern.nnz) * workload.dtype.itemsize + 4 * workload.pattern.nnz
        cache = 2 * self._context.l2_bytes
        return 1 if nbytes > cache else min(_CALLS, 1 + ceil_div(cache, max(nbytes, 1)))

    @cached_property
    def _buffers(self) -> list[tuple[list[DriverArray], DriverArray]]:
        """Each copy's operands and result."""
        like, check = self._like, self.check
        return [
            (list(map(like.upload, check.operands)), like.empty(check.out.shape, check.out.dtype))
            for _ in range(self._copies)
        ]

    @cached_property
    def _ballast(self) -> DriverArray:
        return self._like.empty((4 * self._context.l2_bytes,), np.dtype(np.uint8))

    def _evict(self, times: int) -> None:
        for _ in range(times):
            self._context.fill(self._ballast.address, self._ballast.nbytes, 0)

    def _call_on(
        self, plan: CudaPlan, layout: ResidentLayout, operands: list[DriverArray], out: DriverArray
    ) -> Callable[[], None]:
        kernel = PackedKernel(self.workload, plan, self._load, layout)
        bound = CudaBoundKernel(kernel, Values(self.check.values))
        program = bound.program(self.workload.operand_shapes, self._like)
        return partial(program.run, operands, out, program.new_scratch(self._like))


def _in_rotation(calls: Sequence[Callable[[], object]]) -> Callable[[], object]:
    turns = cycle(calls)
    return lambda: next(turns)()


def _is_close(result: np.ndarray, expected: np.ndarray) -> bool:
    """Compare by norm, leaving out the elements at which half precision overflows."""
    expected = expected.astype(np.float64)
    finite = np.isfinite(expected)
    error = np.linalg.norm(result[finite] - expected[finite])
    return bool(error <= _PEER_TOLERANCE * np.linalg.norm(expected[finite]))
