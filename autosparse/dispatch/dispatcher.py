"""The kernels that have been chosen for one pattern, which tensors with other values share."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from autosparse.backends import backend_for
from autosparse.backends.base import PackedKernel
from autosparse.backends.cpu.modules import pool_is_loaded
from autosparse.backends.defaults import usual_config, with_defaults
from autosparse.dispatch import choice
from autosparse.dispatch.determinism import is_deterministic
from autosparse.hardware.devices import Device, device_for, host_cpu
from autosparse.hardware.threads import allowed_threads
from autosparse.knobs import Config
from autosparse.matrix.pattern import Pattern, transpose_with_scipy
from autosparse.ops import Operator
from autosparse.ops.structural import Launcher
from autosparse.ops.transpose import Transpose
from autosparse.runtime.operands import Operands
from autosparse.runtime.values import Values
from autosparse.schedule.pin import Pin
from autosparse.schedule.signature import Signature, precision_for
from autosparse.schedule.workload import Workload

_CAPACITY = 1024  # signatures

# For each any-width signature, the first signature that it could have served
_first_widths: dict[Signature, Signature] = {}


@dataclass
class Tier:
    """The kernel that now serves one signature. Unless it is final, a better one may replace it."""

    workload: Workload | None = None  # the signature's own, whatever the kernel's is
    kernel: PackedKernel | None = None
    is_final: bool = False
    expected_calls: float | None = None  # for which the kernel was chosen


@dataclass(frozen=True)
class SelectedKernel:
    """The kernel for a call."""

    kernel: PackedKernel
    dtype: np.dtype  # of the result, as the caller gets it
    tier: Tier | None = None


class Dispatcher:
    """Selects the logged kernel for each call, or else a baseline that is quick to prepare."""

    def __init__(self, pattern: Pattern, pin: Pin | None = None, threads: int | None = None) -> None:
        self.pattern, self.pin, self.threads = pattern, pin or Pin(), threads
        self.caches: weakref.WeakSet[Any] = weakref.WeakSet()  # of calls, to clear when a choice changes
        self.new_values: Any = None  # its `NewValues`, once it has served values
        self.widths_vary = True  # so that a kernel for any width may spare many compiles
        self.upgrades = 0  # how many of its kernels came from the background
        self.earlier_calls = 0.0  # that the matrix has had elsewhere, which count towards an upgrade
        self.may_predict = True  # unless the pattern only stands in for one with the same row lengths
        self._expected_calls = 1.0  # of each operator
        self._tier = functools.lru_cache(_CAPACITY)(_new_tier)
        self._passes: dict[tuple[str, Device], Launcher] = {}
        self._routines: Any = None  # by the second pattern, weakly, and then by the signature
        self._linear_configs: dict[tuple[np.dtype, Device], Config] = {}  # tuned at some number of tokens
        self._transpose: Callable[[], Dispatcher | None] = lambda: None

    def select(self, op: Operator, operands: Operands, values: Values) -> SelectedKernel:
        """Select a kernel on the GPU that has the call's operands or values, or else on the CPU."""
        dtype = op.formula.result_dtype(values.dtype, operands.dtypes.values())
        signature = Signature.of(op, operands.features, values.features, precision_for(dtype))
        device = device_for(
            values.target if operands.target == "cpu" and op.reads_values else operands.target
        )
        tier = self.tier_for(signature, device, values)
        assert tier.kernel
        return SelectedKernel(tier.kernel, dtype, tier)

    def tier_for(self, signature: Signature, device: Device, values: Values | None = None) -> Tier:
        """The first `values` that ask decide which traits its kernel uses. It is right for any others too."""
        tier = self._tier(signature, device, is_deterministic())
        if not tier.is_final and tier.expected_calls != self._expected_calls:
            self._choose(tier, Workload.of(signature, self.pattern, device, self.threads), values)
        return tier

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
        if workload.op.formula.is_routine:
            self._routines_with(workload.second_pattern)[signature] = backend.routine(workload, config)
            self._forget_calls()
            return
        kernel = kernel or backend.build(workload, config)
        for deterministic in (False, True):
            tier = self._tier(signature, workload.device, deterministic)
            tier.workload, tier.kernel, tier.is_final = workload, kernel, True
        if signature.transposed:
            self._linear_configs[workload.dtype, workload.device] = config
        self._forget_calls()

    def reinstate(self, tier: Tier, earlier: Tier) -> None:
        """Give a tier the kernel that an earlier copy of it has."""
        vars(tier).update(vars(earlier))
        self._forget_calls()

    def passes(self, name: str) -> Launcher:
        """Return what runs an operator that moves entries. Patterns are on the host, so the CPU does."""
        if (name, host_cpu()) not in self._passes:
            workload = Workload.of(Signature.structural(name), self.pattern, threads=self.threads)
            self.adopt(workload, choice.choose(workload, Pin(), None, calls=1)[0])
        return self._passes[name, host_cpu()]

    def routine(self, signature: Signature, other: Pattern | None = None) -> Any:
        """Return what runs an operator with loops of its own. `other` is its second matrix's pattern."""
        routines = self._routines_with(other or self.pattern)
        if (routine := routines.get(signature)) is None:
            workload = Workload.of(signature, self.pattern, threads=self.threads, other=other)
            config = choice.choose(workload, Pin(), None, calls=0)[0]
            routine = routines[signature] = backend_for(workload.device).routine(workload, config)
        return routine

    def transposed(self, in_torch: bool = False) -> Dispatcher:
        """Return the transpose's dispatcher, which is made once and has no pinned format."""
        if (other := self._transpose()) is None:
            if pool_is_loaded():
                pattern = Transpose().run(self.passes(Transpose.name).beside(in_torch), self.pattern, None)[0]
            else:  # a program that runs only on a GPU then needs no CPU kernel
                pattern = transpose_with_scipy(self.pattern)
            other = Dispatcher(pattern, threads=self.threads)
            self._transpose, other._transpose = lambda: other, weakref.ref(self)  # so there is no cycle
        return other

    def _choose(self, tier: Tier, workload: Workload, values: Values | None) -> None:
        tuned = (
            self._linear_configs.get((workload.dtype, workload.device))
            if workload.signature.transposed
            else None
        )
        config, origin = choice.choose(workload, self.pin, None, 0 if tuned else self._expected_calls, values)
        backend = backend_for(workload.device)
        if origin == "default" and tuned:  # a linear layer's config suits any number of tokens
            config, origin = with_defaults(tuned, workload), "measured"
        is_final = origin != "default" or is_deterministic() or backend.break_even(workload) == math.inf
        if is_final:
            kernel = backend.build(workload, config)
        else:
            kernel = self._baseline(_for_all_allowed_threads(workload))
        tier.workload, tier.kernel, tier.is_final = workload, kernel, is_final
        tier.expected_calls = self._expected_calls

    def _baseline(self, workload: Workload) -> PackedKernel:
        """Return the default kernel, or the one for any width where that is tuned or spares a compile."""
        backend, signature = backend_for(workload.device), workload.signature
        config, general = usual_config(workload, self.pin), replace(workload, signature=signature.any_width())
        if general.signature != signature:
            is_tuned = choice.choose(general, self.pin, None, 0)[1] == "measured"
            is_first = _first_widths.setdefault(general.signature, signature) == signature
            if is_tuned or (
                self.widths_vary
                and not backend.is_compiled(workload, config)
                and (not is_first or backend.is_compiled(general, usual_config(general, self.pin)))
            ):
                return self.tier_for(general.signature, workload.device).kernel  # type: ignore[return-value]
        return backend.build(workload, config)

    def _routines_with(self, other: Pattern) -> dict[Signature, Any]:
        if self._routines is None:
            self._routines = weakref.WeakKeyDictionary()
        return self._routines.setdefault(other, {})

    def _forget_calls(self) -> None:
        for cache in list(self.caches):
            cache.clear()


def _for_all_allowed_threads(workload: Workload) -> Workload:
    """Return the workload for all allowed threads. Each call keeps to a lower limit while that lasts."""
    return replace(workload, threads=allowed_threads()) if workload.follows_limits else workload


def _new_tier(signature: Signature, device: Device, deterministic: bool) -> Tier:
    return Tier()
