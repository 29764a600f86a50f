"""The calls that have been prepared for one matrix: one pattern with one set of values."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from autosparse.backends import backend_for
from autosparse.backends.base import BoundKernel, PackedKernel
from autosparse.concurrency.lazy import cached_property
from autosparse.dispatch.determinism import is_deterministic
from autosparse.dispatch.dispatcher import Dispatcher, SelectedKernel
from autosparse.dispatch.fixed import FixedConfig
from autosparse.dispatch.new_values import NewValues
from autosparse.dispatch.tiers import TieredCall
from autosparse.dispatch.usage import USES, WorkloadCost, seconds_of
from autosparse.ops import Operator
from autosparse.runtime.call import Call
from autosparse.runtime.call_cache import CallCache, types_of
from autosparse.runtime.operands import ArrayType, Operands
from autosparse.runtime.values import Values

_CALLS_BEFORE_BINDING = 8  # for any values but a pattern's first, which may be gone after one call


class KernelCache:
    """A warm call is one lookup here. A cold one asks the dispatcher for a kernel, and binds the values."""

    def __init__(self, dispatcher: Dispatcher, values: Values) -> None:
        self._dispatcher, self._values = dispatcher, values
        self._unbound_calls: float = 0
        if values.is_on_gpu:  # these are always read where they are
            self._unbound_calls = math.inf
            dispatcher.new_values = dispatcher.new_values or NewValues(dispatcher)
        elif not values.is_absent:
            if dispatcher.new_values:
                self._unbound_calls = _CALLS_BEFORE_BINDING
            else:
                dispatcher.new_values = NewValues(dispatcher)

    def run(self, op: Operator, operands: Sequence[Any], out: Any = None) -> Any:
        if (uses := USES.get()) is not None:
            uses.append(self._timed(op, operands))
        if is_deterministic():
            return self._deterministic_calls.run(op, operands, out)
        if self._unbound_calls > 0 and op.reads_values:
            self._unbound_calls -= 1
            result = self._dispatcher.new_values.run(op, self._values, operands, out)
            if result is not NotImplemented:
                return result
        return self._calls.run(op, operands, out)

    def bind(self, kernel: PackedKernel) -> BoundKernel:
        """Return a kernel with the values packed for it, which calls here share while it is held."""
        return self._binder.bind(kernel)

    @cached_property
    def _binder(self) -> Binder:
        return Binder(self._dispatcher, self._values)

    @cached_property
    def _calls(self) -> CallCache:
        return self._new_calls()

    @cached_property
    def _deterministic_calls(self) -> CallCache:
        return self._new_calls()

    def _new_calls(self) -> CallCache:
        self._dispatcher.caches.add(calls := CallCache(self._binder.prepare))
        return calls

    def _timed(self, op: Operator, operands: Sequence[Any]) -> WorkloadCost:
        call = partial(self._calls.run, op, operands, None)
        call()
        tier: Any = self._binder.select(op, types_of(op, operands))[1].tier
        adopt = partial(self._dispatcher.adopt, tier.workload)
        reinstate = partial(self._dispatcher.reinstate, tier, replace(tier))
        seconds = seconds_of(call, tier.workload.device)
        return WorkloadCost(tier.workload, self._dispatcher.pin, seconds, adopt, reinstate)


class Binder:
    """Prepares calls for one set of values, whether a dispatcher or a fixed config selects their kernels."""

    def __init__(self, selector: Dispatcher | FixedConfig, values: Values) -> None:
        self._selector, self._values = selector, values
        self._bound: weakref.WeakValueDictionary[PackedKernel, BoundKernel] = weakref.WeakValueDictionary()

    def select(self, op: Operator, types: list[ArrayType]) -> tuple[Operands, SelectedKernel]:
        operands = Operands.of(op, self._selector.pattern, self._values, types)
        return operands, self._selector.select(op, operands, self._values)

    def bind(self, kernel: PackedKernel) -> BoundKernel:
        """Pack the values for a kernel. They stay packed for as long as the result is held."""
        if (bound := self._bound.get(kernel)) is None:
            bound = self._bound[kernel] = backend_for(kernel.workload.device).bind(kernel, self._values)
        return bound

    def prepare(self, op: Operator, types: list[ArrayType]) -> Call:
        operands, selection = self.select(op, types)

        def prepare_on(kernel: PackedKernel) -> Call:
            return self.bind(kernel).prepare(operands, selection.dtype)

        if isinstance(self._selector, FixedConfig) or selection.tier is None or selection.tier.is_final:
            return prepare_on(selection.kernel)
        return TieredCall(self._selector, selection.tier, self._values, prepare_on)
