"""Checks and times a GPU's candidates, for a search on this machine and for a bundle alike."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import numpy as np

from autosparse.backends.base import PackedKernel
from autosparse.backends.cuda.passes import GpuPasses
from autosparse.backends.cuda.peers import cusparse_calls, on_side_streams
from autosparse.backends.cuda.plan import CudaPlan
from autosparse.backends.cuda.program import CudaBoundKernel, Load, ResidentLayout
from autosparse.hardware import driver
from autosparse.hardware.threads import allowed_threads
from autosparse.knobs import Config
from autosparse.measure.bench import Bench
from autosparse.measure.result import Result
from autosparse.runtime.gpu_arrays import OwnArray
from autosparse.runtime.operands import ArrayType, Operands
from autosparse.runtime.values import Values
from autosparse.schedule.workload import Workload

_CALLS, _LONG_CALL = 8, 0.001  # in a sample, unless one takes so many seconds
_HEAD_STARTS = (8, 32, 128)  # clears of four times the L2 cache, tried until the host keeps ahead


class GpuBench(Bench):
    """The device's own clock times the calls, with a warm cache."""

    def __init__(self, workload: Workload, default: Config, seed: int, load: Load) -> None:
        self._load = load
        super().__init__(workload, default, seed)

    def prebuild(self, configs: list[Config]) -> None:
        """On all cores. A source that fails is left to fail again in its trial."""
        with ThreadPoolExecutor(allowed_threads()) as pool:
            for spec in {CudaPlan.of(self.workload, config).spec for config in configs}:
                pool.submit(self._load, spec)

    def check_only(self, config: Config) -> Result:
        """Verify without timing, also on the arrays and a side stream of each library that is installed."""

        def verify() -> None:
            self.verified(config)
            if self.workload.op.formula.moves_entries:
                return
            workload, check = self.workload, self.check
            operands = [check.arrays[name] for name in workload.operand_shapes]
            types = [ArrayType(np.ndarray, array.shape, array.dtype, "cpu") for array in operands]
            described = Operands.of(workload.op, workload.pattern, Values(check.values), types)
            call = self._bound(config).prepare(described, workload.dtype)
            for run in on_side_streams(workload, call.run, operands):
                check.verify(lambda run=run: np.copyto(check.out.view(workload.dtype), run()))  # type: ignore[misc]

        return self._attempt(verify)

    @cached_property
    def _home(self) -> OwnArray:
        return OwnArray(self.workload.gpu.ordinal)

    @cached_property
    def _operands(self) -> list[OwnArray]:
        return [self._home.upload(operand) for operand in self.check.operands]

    @cached_property
    def _out(self) -> OwnArray:
        return self._home.empty(self.check.out.shape, self.check.out.dtype)

    @cached_property
    def _ballast(self) -> OwnArray:
        return OwnArray(self._home.device, (4 * driver.context(self._home.device).l2_bytes,))

    def verified(self, config: Config) -> Callable[[], object]:
        workload, check = self.workload, self.check
        if workload.op.formula.moves_entries:
            passes = GpuPasses(self._load, workload.gpu)
            check.verify(call := partial(check.sample.run, passes, workload.pattern, check.values))
            return call
        program = self._bound(config).program(workload.operand_shapes)
        run = partial(program.run, self._operands, self._out, program.new_spare(self._home))

        def there_and_back() -> None:
            self._out.write(check.out)
            run()
            check.out[...] = self._out.to_numpy()

        check.verify(there_and_back)
        return run

    def _bound(self, config: Config) -> CudaBoundKernel:
        plan = CudaPlan.of(self.workload, config)
        kernel = PackedKernel(self.workload, plan, self._load, ResidentLayout(self.workload, plan))
        return CudaBoundKernel(kernel, Values(self.check.values))

    def peers(self) -> list[tuple[str, Callable[[], object]]]:
        peers = []
        for calls in cusparse_calls(self.workload, self.check.arrays):
            with contextlib.suppress(Exception):  # a library that fails costs only its own baseline
                for call in calls:
                    call()  # the first loads the library
                    peers.append(("cusparse", call))
        return peers

    def sample(self, call: Callable[[], Any]) -> float:
        """A small kernel ends before the host can launch the next, so the GPU is kept busy as they queue."""
        context = driver.context(self._home.device)
        if (first := context.seconds_of(call)) > _LONG_CALL:
            return first
        for clears in _HEAD_STARTS:
            for _ in range(clears):
                context.clear(self._ballast.address, self._ballast.nbytes)
            call()  # loads the cache again
            seconds, in_time = context.seconds_if_queued(lambda: [call() for _ in range(_CALLS)])
            if in_time:
                break
        return seconds / _CALLS
