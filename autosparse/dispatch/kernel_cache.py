"""The calls that have been prepared for one matrix: one pattern with one set of values."""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from autosparse.backends import backend_for
from autosparse.backends.base import BoundKernel, PackedKernel
from autosparse.dispatch.dispatcher import Dispatcher, Selection
from autosparse.dispatch.fixed import FixedConfig
from autosparse.dispatch.usage import USES, WorkloadCost
from autosparse.ops import Operator
from autosparse.runtime.call import Call
from autosparse.runtime.call_cache import CallCache, types_of
from autosparse.runtime.operands import ArrayType, Operands
from autosparse.runtime.values import Values


class KernelCache:
    """A warm call is one lookup here. A cold one asks the selector for a kernel, and binds the values."""

    def __init__(self, selector: Dispatcher | FixedConfig, values: Values) -> None:
        self._binder = _Binder(selector, values)
        self._calls = CallCache(self._binder.prepare)
        selector.caches.add(self)

    def run(self, op: Operator, operands: Sequence[Any], out: Any = None) -> Any:
        if (uses := USES.get()) is not None:
            self._record(uses, op, operands)
        return self._calls.run(op, operands, out)

    def bind(self, kernel: PackedKernel) -> BoundKernel:
        """Pack the values now, and not at the first call. They stay packed while the result is held."""
        return self._binder.bind(kernel)

    def clear(self) -> None:
        self._calls.clear()

    def _record(self, uses: list[WorkloadCost], op: Operator, operands: Sequence[Any]) -> None:
        if not isinstance(dispatcher := self._binder.selector, Dispatcher):
            return
        for _ in range(2):  # the first may have a kernel to build
            start = time.perf_counter()
            self._calls.run(op, operands, None)
        seconds = time.perf_counter() - start
        workload = self._binder.select(op, types_of(op, operands))[1].kernel.workload
        uses.append(WorkloadCost(workload, dispatcher.pin, seconds, partial(dispatcher.adopt, workload)))


class _Binder:
    """Prepares calls. It is apart from the cache so that there is no cycle, which would keep large arrays."""

    def __init__(self, selector: Dispatcher | FixedConfig, values: Values) -> None:
        self.selector, self._values = selector, values
        self._bound: weakref.WeakValueDictionary[PackedKernel, BoundKernel] = weakref.WeakValueDictionary()

    def select(self, op: Operator, types: list[ArrayType], calls_made: int = 0) -> tuple[Operands, Selection]:
        operands = Operands.of(op, self.selector.pattern, self._values, types)
        return operands, self.selector.select(op, operands, self._values, calls_made)

    def bind(self, kernel: PackedKernel) -> BoundKernel:
        if (bound := self._bound.get(kernel)) is None:
            bound = self._bound[kernel] = backend_for(kernel.workload.device).bind(kernel, self._values)
        return bound

    def prepare(self, op: Operator, types: list[ArrayType], calls_made: int = 0) -> Call:
        operands, selection = self.select(op, types, calls_made)
        call = self.bind(selection.kernel).prepare(operands, selection.dtype)
        if selection.upgrade_after == math.inf:
            return call
        return TieredCall(call, selection.upgrade_after, partial(self.prepare, op, types))


class TieredCall:
    """A call of the baseline tier, which gives way once it has taken as long as a better one will to make.

    It counts for one set of values, since values that change at every call are quickest left unpacked.
    """

    def __init__(self, call: Call, due: float, upgrade: Callable[[int], Call]) -> None:
        self._call, self._due, self._upgrade, self._made = call, max(due, 2), upgrade, 0

    def run(self, operands: Sequence[Any], out: Any) -> Any:
        self._made += 1
        if self._made >= self._due:
            self._due = math.inf
            self._call = self._upgrade(self._made)
        return self._call.run(operands, out)
