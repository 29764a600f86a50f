"""Moving from a baseline kernel to a better one, without making any call wait."""

from __future__ import annotations

import logging
import math
import os
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from autosparse.backends import backend_for
from autosparse.backends.base import PackedKernel
from autosparse.backends.defaults import default_config, usual_config
from autosparse.dispatch import choice
from autosparse.dispatch.determinism import is_deterministic
from autosparse.dispatch.dispatcher import Dispatcher, Tier
from autosparse.formats import declarations, repeat_declarations
from autosparse.hardware.cgroups import memory_limit
from autosparse.knobs import Config
from autosparse.runtime import service
from autosparse.runtime.call import Call
from autosparse.runtime.values import Values
from autosparse.schedule.workload import Workload

_CALLS_TO_COME = 20  # for each that has been made, as a guess
_ROUNDS, _CALLS_IN_A_TURN = 5, 3  # a turn's first call loads the caches, and is not timed
_LEAST_GAIN = 1.05
_MOST_UPGRADES = 8  # of one pattern, since each may hold a packed copy of the matrix
_BYTES_PER_ENTRY, _SHARE_OF_MEMORY = 40, 0.25  # that packing takes in both processes, and that it may take

_logger = logging.getLogger("autosparse")

Contender = tuple[PackedKernel, Call]


class TieredCall:
    """Runs the baseline until its calls have taken about as long as making a better kernel will.

    Challengers are then made in the background, and take turns with the baseline on the user's own calls.
    The fastest stays. It counts for one set of values, since those that keep changing are best left unpacked.
    """

    def __init__(
        self, dispatcher: Dispatcher, tier: Tier, values: Values, prepare: Callable[[PackedKernel], Call]
    ) -> None:
        assert tier.workload and tier.kernel
        self._dispatcher, self._tier, self._values, self._prepare = dispatcher, tier, values, prepare
        self._workload, self._kernel, self._call = tier.workload, tier.kernel, prepare(tier.kernel)
        self._break_even = backend_for(self._workload.device).break_even(self._workload)
        self._calls_left = max(self._break_even - dispatcher.earlier_calls, 2)  # until `_advance` has work
        self._job: tuple[int, Future[list[Contender]]] | None = None  # with the process that has its thread
        self._contest: _Contest | None = None
        self._lock = threading.Lock()

    def run(self, operands: Sequence[Any], out: Any) -> Any:
        self._calls_left -= 1
        if self._calls_left > 0 or is_deterministic() or not self._lock.acquire(blocking=False):
            return self._call.run(operands, out)
        try:
            return self._advance(operands, out)
        finally:
            self._lock.release()

    def _advance(self, operands: Sequence[Any], out: Any) -> Any:
        if self._contest:
            result = self._contest.run(operands, out)
            if winner := self._contest.winner:
                self._settle(*winner)
            return result
        if self._job is None or self._job[0] != os.getpid():
            future = service.start(self._challengers)
            self._job = (os.getpid(), future) if future else None
        elif (future := self._job[1]).done():
            if error := future.exception():  # which costs only speed
                _logger.debug("no upgrade for %s", self._workload.op.name, exc_info=error)
            challengers = [] if error else future.result()
            self._job, self._contest = None, _Contest([(self._kernel, self._call), *challengers])
            if not challengers:
                self._settle(self._kernel, self._call)
        return self._call.run(operands, out)

    def _settle(self, kernel: PackedKernel, call: Call) -> None:
        if not self._tier.is_final:
            self._tier.kernel, self._tier.is_final = kernel, True
            if kernel.plan.config != default_config(kernel.workload):
                self._dispatcher.upgrades += 1
        self._kernel, self._call, self._contest, self._calls_left = kernel, call, None, math.inf

    def _challengers(self) -> list[Contender]:
        """Build the kernels that might beat the present one. This runs on a background thread."""
        workload, pin, kernel = self._workload, self._dispatcher.pin, self._kernel
        if self._tier.is_final:  # other values have had their contest
            kernels = [self._tier.kernel] if self._tier.kernel and self._tier.kernel is not kernel else []
            return [(each, self._prepare(each)) for each in kernels]
        configs = [usual_config(workload, pin)]
        has_room = workload.pattern.nnz * _BYTES_PER_ENTRY <= _SHARE_OF_MEMORY * memory_limit()
        if has_room and self._dispatcher.may_predict and self._dispatcher.upgrades < _MOST_UPGRADES:
            configs.append(
                choice.choose(workload, pin, None, self._break_even * _CALLS_TO_COME, self._values)[0]
            )
        if kernel.workload.signature == workload.signature:
            configs = [config for config in configs if config != kernel.plan.config]
        kernels = [_build(workload, config) for config in dict.fromkeys(configs)]
        return [(each, self._prepare(each)) for each in kernels]


class _Contest:
    """Times the contenders in turns. The first is the incumbent, which stays unless it is clearly beaten."""

    def __init__(self, contenders: list[Contender]) -> None:
        self._contenders, self._made = contenders, 0
        self._seconds: list[list[float]] = [[] for _ in contenders]
        self.winner: Contender | None = None

    def run(self, operands: Sequence[Any], out: Any) -> Any:
        turn, place = divmod(self._made, _CALLS_IN_A_TURN)
        number = turn % len(self._contenders)
        start = time.perf_counter()
        result = self._contenders[number][1].run(operands, out)
        if place:
            self._seconds[number].append(time.perf_counter() - start)
        self._made += 1
        if self._made == _ROUNDS * _CALLS_IN_A_TURN * len(self._contenders):
            typical = list(map(statistics.median, self._seconds))
            for (kernel, _), seconds in zip(self._contenders, typical, strict=True):
                _logger.debug("%s takes %.3g s with %s", kernel.workload.op.name, seconds, kernel.plan.config)
            typical[0] /= _LEAST_GAIN
            self.winner = self._contenders[typical.index(min(typical))]
        return result


def _build(workload: Workload, config: Config) -> PackedKernel:
    """Packing is done in the helper process, since here it would take the GIL from the user's calls."""
    backend = backend_for(workload.device)
    plan = backend.plan(workload, config)
    code = backend.compile(workload, plan)
    if config == default_config(workload):  # which shares the pattern's arrays
        return PackedKernel(workload, plan, code, backend.pack(workload, plan))
    return PackedKernel(workload, plan, code, service.run(_pack, workload, config, declarations()))


def _pack(workload: Workload, config: Config, formats: Any) -> Any:
    repeat_declarations(formats)
    backend = backend_for(workload.device)
    return backend.pack(workload, backend.plan(workload, config))
