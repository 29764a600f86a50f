"""Recording a model's state, so that it can be put back in place after a trial run."""

from __future__ import annotations

import dataclasses
import operator
import random
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from autosparse.torch.nested_objects import reachable


class RandomState:
    """The state of the global random generators of torch, NumPy and Python."""

    def __init__(self) -> None:
        self._cpu = torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        self._numpy = np.random.get_state()
        self._python = random.getstate()

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        torch.cuda.set_rng_state_all(self._cuda)
        np.random.set_state(self._numpy)
        random.setstate(self._python)


class Snapshot:
    """A record of a model's classes, attributes, hooks and tensors, and of the random state.

    Restoring keeps every object's identity, so optimizers and hook handles stay valid.
    """

    def __init__(self, model: Any) -> None:
        self._random_state = RandomState()
        self._restorers = {
            id(value): restorer for value in reachable(model, _is_state) if (restorer := _restorer(value))
        }

    def restore(self, keep: Sequence[Any] = ()) -> None:
        """Restore everything except the modules in `keep`. Their submodules are still restored."""
        kept = {id(module) for module in keep}
        kept.update(map(id, reachable([vars(module) for module in keep], lambda value: False)))
        for key, restorer in self._restorers.items():
            if key not in kept:
                restorer()
        self._random_state.restore()
        torch.clear_autocast_cache()  # it would go on serving casts that were made without a gradient


def _is_state(value: Any) -> bool:
    """Return whether the object belongs to the model, unlike a trainer or a logger that it refers to."""
    if isinstance(value, torch.nn.Module | SimpleNamespace):
        return True
    if dataclasses.is_dataclass(value):
        return not isinstance(value, type) and not type(value).__module__.startswith("autosparse.")
    return any(kind.__module__.startswith("torch_geometric.data.") for kind in type(value).__mro__)


def _restorer(value: Any) -> Callable[[], Any] | None:
    """Return a function that gives the object its present state again, or None if it has none to record."""
    if isinstance(value, torch.nn.Module):
        return partial(object.__setattr__, value, "__class__", type(value))
    if isinstance(value, dict):
        return partial(_restore_dict, value, dict(value))
    if isinstance(value, list | deque | set):
        return partial(_restore_collection, value, list(value))
    if isinstance(value, torch.Generator):
        return partial(value.set_state, value.get_state())
    if is_lazy(value):
        return partial(_restore_lazy, value, type(value), value.data)
    if isinstance(value, torch.Tensor) and type(value.data) is torch.Tensor and not value.is_meta:
        if value.layout in (torch.sparse_coo, torch.sparse_csr):
            return partial(_restore_sparse, value, value.detach().clone())
        if value.layout is torch.strided and not value.is_nested and not value.is_quantized:
            return partial(_restore_dense, value, value.data, value.detach().clone())
    return None


def _same_objects(these: Any, those: Any) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _restore_dict(target: dict[Any, Any], items: dict[Any, Any]) -> None:
    if not (_same_objects(target, items) and _same_objects(target.values(), items.values())):
        target.clear()
        target.update(items)


def _restore_collection(target: Any, items: list[Any]) -> None:
    if not _same_objects(target, items):
        target.clear()
        if isinstance(target, set):
            target.update(items)
        else:
            target.extend(items)


def _restore_lazy(tensor: Any, lazy_class: type, placeholder: Any) -> None:
    if not is_lazy(tensor):
        tensor.data = placeholder
        tensor.__class__ = lazy_class


def _restore_dense(tensor: Any, memory: Any, elements: Any) -> None:
    if tensor.device != memory.device or tensor.dtype != memory.dtype or not tensor.is_set_to(memory):
        tensor.data = memory
    if not _equal(memory, elements):
        tensor.detach().copy_(elements)


def _restore_sparse(tensor: Any, original: Any) -> None:
    pairs = zip(_arrays_of(tensor), _arrays_of(original), strict=True)
    if not all(_equal(now, then) for now, then in pairs):
        with torch.no_grad():
            tensor.copy_(original)


def _arrays_of(sparse: Any) -> tuple[Any, ...]:
    if sparse.layout is torch.sparse_coo:
        return sparse._indices(), sparse._values()
    return sparse.crow_indices(), sparse.col_indices(), sparse.values()


def _equal(a: Any, b: Any) -> bool:
    """Return whether two tensors have the same elements, where a NaN equals a NaN."""
    return torch.equal(a, b) or (a.shape == b.shape and bool(torch.isclose(a, b, 0, 0, equal_nan=True).all()))
