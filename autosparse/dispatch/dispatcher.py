"""The kernels that have been chosen for one pattern, which tensors with other values share."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from autosparse.backends import backend_for
from autosparse.backends.base import PackedKernel
from autosparse.backends.defaults import with_defaults
from autosparse.dispatch import choice
from autosparse.hardware.devices import Device, device_for, host_cpu
from autosparse.knobs import Config
from autosparse.matrix.pattern import Pattern
from autosparse.ops import Operator
from autosparse.ops.structural import Launcher
from autosparse.ops.transpose import Transpose
from autosparse.runtime.operands import Operands
from autosparse.runtime.values import Values
from autosparse.schedule.pin import Pin
from autosparse.schedule.signature import Signature, precision_for
from autosparse.schedule.workload import Workload

_CAPACITY = 64  # signatures
_CALLS_TO_COME = 20  # for each that has been made, as a guess


@dataclass(frozen=True)
class Selection:
    """The kernel for a call."""

    kernel: PackedKernel
    dtype: np.dtype  # of the result, as the caller gets it
    upgrade_after: float = math.inf  # so many calls repay a better kernel


@dataclass
class _Tiers:
    baseline: PackedKernel | None = None  # the default, which serves until calls repay a better one
    final: PackedKernel | None = None
    expected_calls: float = 0  # for which the baseline was chosen


class Dispatcher:
    """Selects the logged kernel for each call, or else the default and later a predicted one."""

    def __init__(self, pattern: Pattern, pin: Pin | None = None) -> None:
        self.pattern, self.pin = pattern, pin or Pin()
        self.caches: weakref.WeakSet[Any] = weakref.WeakSet()  # the `KernelCache`s that it serves
        self._expected_calls = 1.0  # of each operator
        self._tiers = functools.lru_cache(_CAPACITY)(_new_tiers)
        self._passes: dict[tuple[str, Device], Launcher] = {}
        self._linear_configs: dict[tuple[np.dtype, Device], Config] = {}  # tuned at some number of tokens
        self._transpose: Callable[[], Dispatcher | None] = lambda: None

    def select(self, op: Operator, operands: Operands, values: Values, calls_made: int = 0) -> Selection:
        """A call runs on the GPU that has its operands or the values that it reads, or else on the CPU."""
        dtype = op.formula.result_dtype(values.dtype, operands.dtypes.values())
        signature = Signature.of(op, operands.features, values.features, precision_for(dtype))
        device = device_for(
            values.target if operands.target == "cpu" and op.reads_values else operands.target
        )
        tiers = self._tiers(signature, device)
        if tiers.final is None and (
            calls_made or tiers.baseline is None or tiers.expected_calls != self._expected_calls
        ):
            self._choose(tiers, Workload.of(signature, self.pattern, device), calls_made)
        if tiers.final:
            return Selection(tiers.final, dtype)
        assert tiers.baseline
        return Selection(tiers.baseline, dtype, backend_for(device).break_even(tiers.baseline.workload))

    def expect(self, calls: float) -> None:
        """Set the number of calls that each operator is expected to get."""
        if calls != self._expected_calls:
            self._expected_calls = calls
            self._forget_calls()

    def adopt(self, workload: Workload, config: Config, kernel: PackedKernel | None = None) -> None:
        """Serve the workload's calls with this config from now on."""
        backend, signature = backend_for(workload.device), workload.signature
        if workload.op.formula.moves_entries:
            self._passes[workload.op.name, workload.device] = backend.passes(workload, config)
            return
        self._tiers(signature, workload.device).final = kernel or backend.build(workload, config)
        if signature.transposed:
            self._linear_configs[workload.dtype, workload.device] = config
        self._forget_calls()

    def passes(self, name: str) -> Launcher:
        """Return what runs an operator that moves entries. Patterns are on the host, so the CPU does."""
        if (name, host_cpu()) not in self._passes:
            workload = Workload.of(Signature.structural(name), self.pattern)
            self.adopt(workload, choice.choose(workload, Pin(), None, calls=1)[0])
        return self._passes[name, host_cpu()]

    def transposed(self, in_torch: bool = False) -> Dispatcher:
        """Return the transpose's dispatcher, which is made once and has no pinned format."""
        if (other := self._transpose()) is None:
            passes = self.passes(Transpose.name).beside(in_torch)
            other = Dispatcher(Transpose().run(passes, self.pattern, None)[0])
            self._transpose, other._transpose = lambda: other, weakref.ref(self)  # so there is no cycle
        return other

    def _choose(self, tiers: _Tiers, workload: Workload, calls_made: int) -> None:
        tuned = self._linear_configs.get((workload.dtype, workload.device))
        if not workload.signature.transposed:
            tuned = None
        calls = 0 if tuned else calls_made * _CALLS_TO_COME or self._expected_calls
        config, origin = choice.choose(workload, self.pin, None, calls)
        if origin == "default" and tuned:
            config = with_defaults(tuned, workload)  # its tasks are bands of tokens, however many
        kernel = backend_for(workload.device).build(workload, config)
        if origin != "default" or tuned or calls_made:
            tiers.baseline, tiers.final = None, kernel
        else:
            tiers.baseline, tiers.expected_calls = kernel, self._expected_calls

    def _forget_calls(self) -> None:
        for cache in list(self.caches):
            cache.clear()


def _new_tiers(signature: Signature, device: Device) -> _Tiers:
    return _Tiers()
