"""Serving a pattern whose values are new at every step, for no more than one pass over them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from autosparse.backends import backend_for
from autosparse.backends.cpu.gather import gather
from autosparse.backends.cpu.modules import load_pool
from autosparse.backends.cpu.passes import optional_passes
from autosparse.backends.defaults import default_config
from autosparse.concurrency.lazy import cached_property
from autosparse.dispatch.dispatcher import Dispatcher
from autosparse.hardware.threads import thread_limit
from autosparse.matrix.pattern import Pattern
from autosparse.ops import Operator
from autosparse.ops.terms import VALUE, Operand
from autosparse.runtime.arrays import Recycler, address_of
from autosparse.runtime.call import Call
from autosparse.runtime.call_cache import CallCache
from autosparse.runtime.operands import ArrayType, Operands, ValuesOfType
from autosparse.runtime.values import Values

_LARGE_BYTES = 1 << 17  # of values, from which threads and recycled memory copy them faster than NumPy does
_NARROW = 4  # features, up to which packing the values costs more than any format gains in one call


class NewValues:
    """A dispatcher's calls that take the values as an operand, and so are prepared once for all values."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._pattern, self._threads = dispatcher.pattern, dispatcher.threads
        self._calls = CallCache(functools.partial(_prepare, weakref.proxy(dispatcher)))
        self._recycler = Recycler()
        self._wants_row_order = True  # as the latest call did
        dispatcher.caches.add(self)

    def clear(self) -> None:
        self._calls.clear()

    def run(self, op: Operator, values: Values, operands: Sequence[Any], out: Any) -> Any:
        """Return NotImplemented if the kernel for this call needs its values packed."""
        if values.is_on_gpu:
            return self._calls.run(_WithValues(op, values.in_torch), (values.array.owner, *operands), out)  # type: ignore[union-attr]
        self._wants_row_order = op.formula.combines and not values.features
        if not self._wants_row_order or self._pattern.order is None:
            array: Any = values.array
        elif isinstance(values, _InRowOrder) and values.pattern is self._pattern:
            array = values.in_row_order
        else:
            array = self._copy(values.array, self._pattern.order, values.in_torch)
        return self._calls.run(_WithValues(op, values.in_torch), (array, *operands), out)

    def copy_of(self, array: np.ndarray, in_torch: bool) -> Values:
        """Copy a caller's values, straight into the order in which the kernels will read them."""
        if self._wants_row_order and self._pattern.order is not None and array.ndim == 1:
            return _InRowOrder(self._pattern, self._copy(array, self._pattern.order, in_torch), in_torch)
        return Values(self._copy(array, None, in_torch), in_torch)

    def _copy(self, array: Any, order: np.ndarray | None, in_torch: bool) -> np.ndarray:
        is_plain = array.flags.c_contiguous and array.flags.aligned and array.itemsize in (4, 8)
        if array.nbytes < _LARGE_BYTES or not is_plain:
            return array.copy() if order is None else array.take(order)
        copy = self._recycler.empty(array.shape, array.dtype)
        threads = min(thread_limit(self._threads), array.nbytes // _LARGE_BYTES)
        if order is None:
            load_pool().copy(address_of(copy), address_of(array), array.nbytes, threads, in_torch)
        else:
            gather(optional_passes(threads).beside(in_torch), array, order, copy)
        return copy


class _InRowOrder(Values):
    """Values that were copied into a pattern's row order. The given order is restored if it is needed."""

    def __init__(self, pattern: Pattern, in_row_order: np.ndarray, in_torch: bool) -> None:
        super().__init__(in_row_order, in_torch)
        self.pattern, self.in_row_order = pattern, in_row_order

    @cached_property
    def array(self) -> np.ndarray:
        return self.pattern.to_given_order(self.in_row_order)


class _WithValues(NamedTuple):
    op: Operator
    in_torch: bool

    @property
    def operands(self) -> tuple[Operand, ...]:
        return VALUE, *self.op.operands


class _NeedsPacking:
    def run(self, operands: Sequence[Any], out: Any) -> Any:
        return NotImplemented


def _prepare(dispatcher: Dispatcher, callee: _WithValues, types: list[ArrayType]) -> Call:
    values_type, *others = types
    stand_in = ValuesOfType(values_type, callee.in_torch)
    operands = Operands.of(callee.op, dispatcher.pattern, stand_in, others)
    selection = dispatcher.select(callee.op, operands, stand_in)
    workload = selection.kernel.workload
    backend = backend_for(workload.device)
    kernel = backend.bind_per_call(selection.kernel, values_type)
    if kernel is None and not dispatcher.pin.name and workload.signature.iteration.size <= _NARROW:
        kernel = backend.bind_per_call(backend.build(workload, default_config(workload)), values_type)
    if kernel is None:
        return _NeedsPacking()
    return kernel.prepare(
        replace(operands, types={VALUE.label: values_type, **operands.types}), selection.dtype
    )
