"""From the tensors that a torch op is given to the kernels of their matrix.

A pattern comes as `[coordinates]` of shape [2, entries], as CSR's `[indptr, indices]`, or as those with the
`order` of a `Pattern`. Tensors that stand for a `SparseTensor` are its own memory, which nobody changes, so
their addresses identify them. Any others are a caller's, and are identified by their contents,
unless `device_graphs` runs the call.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache

from autosparse.api.structure import Structure
from autosparse.dispatch.dispatcher import Dispatcher
from autosparse.dispatch.kernel_cache import KernelCache
from autosparse.dispatch.sorting import sort_entries
from autosparse.errors import InputError
from autosparse.matrix.pattern import Pattern
from autosparse.runtime.gpu_arrays import TorchArray, as_array, on_host
from autosparse.runtime.torch_tensors import numpy_to_torch
from autosparse.runtime.values import Values, require_entries
from autosparse.torch.memo import derived, fingerprint, is_sealed

_VALUE_SETS = 4  # that stay packed for one of a caller's graphs
_LARGE = 50_000  # entries, from which a layer repays a kernel for its own widths at once

_own_patterns: weakref.WeakValueDictionary[Hashable, OwnPattern] = weakref.WeakValueDictionary()
_own_values: weakref.WeakValueDictionary[Hashable, OwnValues] = weakref.WeakValueDictionary()


class OwnPattern:
    """A structure's pattern as torch tensors. The ops know it by them for as long as this lives."""

    def __init__(self, structure: Structure) -> None:
        pattern, self.dispatcher = structure.pattern, structure.dispatcher
        pattern.require_matrix("a product")
        arrays = pattern.indptr.copy(), pattern.indices, pattern.order  # the copy tells two pins apart
        self.tensors = [torch.from_numpy(array) for array in arrays if array is not None]
        self.ones = OwnValues(Values())
        _own_patterns[tuple(map(_identity, self.tensors))] = self


class OwnValues:
    """A tensor's values as a torch tensor, with their kernels on each pattern that they have met."""

    def __init__(self, values: Values) -> None:
        array = values.array
        self._values = Values(array, in_torch=True)  # not `values`, which holds this
        self._caches: dict[Dispatcher, KernelCache] = {}
        self.tensor = None
        if array is not None:
            self.tensor = array.owner if isinstance(array, TorchArray) else numpy_to_torch(on_host(array))
            _own_values[_identity(self.tensor)] = self

    def kernels(self, dispatcher: Dispatcher) -> KernelCache:
        if dispatcher not in self._caches:
            self._caches[dispatcher] = KernelCache(dispatcher, self._values)
        return self._caches[dispatcher]


class _CallersGraph:
    """A pattern from a caller. Values that come again, as a graph's normalisation does, stay packed."""

    def __init__(self, pattern: Pattern, is_a_layers: bool) -> None:
        self._dispatcher, self._lock = Dispatcher(pattern), threading.Lock()
        self._dispatcher.widths_vary = not is_a_layers or pattern.nnz < _LARGE
        self._ones = KernelCache(self._dispatcher, Values(in_torch=True))
        self._recent = LRUCache[Hashable, KernelCache](_VALUE_SETS)

    def kernels(self, values: Any) -> KernelCache:
        if values is None:
            return self._ones
        if values.is_cuda or values.dim() > 1:  # these are read where they are
            return _for_one_call(self._dispatcher, values)
        key = fingerprint(values)
        with self._lock:
            if key not in self._recent:
                self._recent[key] = KernelCache(
                    self._dispatcher, Values.copy_of(values, self._dispatcher.pattern.nnz)
                )
            return self._recent[key]


def is_own(pattern: Sequence[Any]) -> bool:
    return tuple(map(_identity, pattern)) in _own_patterns


def kernels_for(pattern: Sequence[Any], rows: int, cols: int, transposed: bool, values: Any) -> KernelCache:
    """Return the kernels of the matrix with this pattern, shape and values, or those of its transpose."""
    own = _own_patterns.get(tuple(map(_identity, pattern)))
    if own is None or own.dispatcher.pattern.shape != (rows, cols):

        def build() -> _CallersGraph:
            return _CallersGraph(read_pattern(pattern, rows, cols, transposed), is_sealed(pattern[0]))

        return derived(("graph", rows, cols, transposed), pattern, build).kernels(values)
    dispatcher = own.dispatcher.transposed(in_torch=True) if transposed else own.dispatcher
    if values is None:
        return own.ones.kernels(dispatcher)
    require_entries(values.shape, dispatcher.pattern.nnz)
    if values.is_contiguous() and (known := _own_values.get(_identity(values))):
        return known.kernels(dispatcher)
    return _for_one_call(dispatcher, values)


def read_pattern(tensors: Sequence[Any], rows: int, cols: int, transposed: bool) -> Pattern:
    """Check and copy a caller's pattern."""
    arrays = [on_host(as_array("the pattern", tensor)) for tensor in tensors]
    if len(arrays) == 1:
        [coords] = arrays
        if coords.ndim != 2 or len(coords) != 2:
            raise InputError(f"index must have shape (2, entries), got {coords.shape}")
    else:
        pattern = Pattern.from_csr(arrays[0], arrays[1], (rows, cols))
        if len(arrays) == 2 and not transposed:
            return pattern
        coords = np.array(pattern.coords())
        if len(arrays) == 3:
            coords = coords[:, np.argsort(arrays[2])]
    if transposed:
        return Pattern.from_coo(coords[1], coords[0], (cols, rows), sort_entries)
    return Pattern.from_coo(coords[0], coords[1], (rows, cols), sort_entries)


def _for_one_call(dispatcher: Dispatcher, values: Any) -> KernelCache:
    require_entries(values.shape, dispatcher.pattern.nnz)
    return KernelCache(dispatcher, Values.adopting(values))


def _identity(tensor: Any) -> Hashable:
    return tensor.data_ptr(), tensor.shape, tensor.dtype
