"""A cache of what is computed from a caller's tensors, valid only while their contents stay the same.

torch's version counters miss an edit through `.data` or NumPy, so the contents are read again at every use.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import xxhash
from cachetools import LRUCache
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from autosparse.runtime.arrays import as_operand

Value = TypeVar("Value")

_RECENT, _PER_STORAGE = 8, 16

_by_storage: Any = WeakIdKeyDictionary()
_recent = LRUCache[Hashable, Any](_RECENT)  # serves tensors that are made anew for each call
_sealed: Any = WeakIdKeyDictionary()  # for each storage, the fingerprints of its views
_lock = threading.Lock()


def derived(
    tag: Hashable, tensors: Sequence[Any], build: Callable[[], Value], *, frozen: bool = False
) -> Value:
    """Return what `build` makes of the tensors, and call it only if their contents are new.

    The value lives as long as the first tensor's memory, so it must not hold a reference to that tensor.
    If `frozen`, the caller has promised to make only edits that torch's version counters see.
    """
    identify = version_of if frozen else fingerprint
    state = tuple(None if tensor is None else identify(tensor) for tensor in tensors)
    storage, place = tensors[0].untyped_storage(), (tag, tensors[0].storage_offset())
    with _lock:
        if (kept := _by_storage.get(storage)) is None:
            kept = _by_storage[storage] = LRUCache[Hashable, Any](_PER_STORAGE)
        if (known := kept.get(place)) and known[0] == state:
            return known[1]
        value = None if frozen else _recent.get((tag, state))
    if value is None:
        with torch.inference_mode(False), torch.no_grad():  # autograd may want to save it later
            value = build()
    with _lock:
        kept[place] = state, value
        if storage not in _sealed:
            _recent[tag, state] = value
    return value


def seal(tensor: Any) -> Any:
    """Promise that the tensor's memory will change only in ways that its version counter sees."""
    _sealed[tensor.untyped_storage()] = {}
    return tensor


def is_sealed(tensor: Any) -> bool:
    return tensor.untyped_storage() in _sealed


def sealed_copies(tensors: Sequence[Any]) -> list[Any]:
    """Return tensors with these contents that need not be read again to be recognised."""
    if all(map(is_sealed, tensors)):
        return list(tensors)
    return derived("copies", tensors, lambda: [seal(tensor.clone()) for tensor in tensors])


def fingerprint(tensor: Any) -> Hashable:
    """Return the tensor's shape, dtype and device, with a 128-bit hash of its elements."""
    is_dense = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    if not is_dense or (known := _sealed.get(tensor.untyped_storage())) is None:
        return _hashed(tensor)
    view = tensor._version, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    if view not in known:
        known[view] = _hashed(tensor)
    return known[view]


def _hashed(tensor: Any) -> Hashable:
    elements = np.ascontiguousarray(as_operand("a tensor", tensor.detach().cpu()))
    digest = xxhash.xxh3_128_digest(elements.reshape(-1).view(np.uint8).data)
    return tensor.shape, tensor.dtype, tensor.device, digest


@functools.cache
def _optimizer_steps() -> list[int]:
    """Return a one-element list that counts optimizer steps, as fused ones skip the version counters."""
    steps = [0]

    def count(*args: Any) -> None:
        steps[0] += 1

    register_optimizer_step_post_hook(count)
    return steps


def version_of(tensor: Any) -> Hashable:
    """Return a cheap key that changes with every edit that torch can see."""
    if tensor.is_inference():  # it has no counter
        return fingerprint(tensor)
    return (
        _optimizer_steps()[0],
        StorageWeakRef(tensor.untyped_storage()),  # an address alone may be reused by another tensor
        tensor.data_ptr(),
        tensor._version,
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
    )
