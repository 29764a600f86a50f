"""Finding and copying the tensors inside a model's inputs and outputs, such as PyG's `Data`."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections import UserDict, deque
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

COLLECTIONS = (list, tuple, set, deque)
_ALWAYS_COPIED = (dict, np.ndarray, torch.Generator, *COLLECTIONS)


def reachable(root: Any, enters: Callable[[Any], bool]) -> Iterator[Any]:
    """Yield `root` and, once each, everything in its containers and in the objects that `enters` accepts."""
    seen, pending = {}, [root]
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        yield value
        if isinstance(value, dict):
            pending.extend(reversed(value.values()))
        elif isinstance(value, COLLECTIONS):
            pending.extend(reversed(list(value)))
        elif enters(value):
            if hasattr(value, "__dict__"):
                pending.append(vars(value))
            elif dataclasses.is_dataclass(value):  # it has slots
                pending.extend(getattr(value, field.name) for field in dataclasses.fields(value))


def _holds_data(value: Any) -> bool:
    """Return whether the object is a record of data, and not a module, a lock, a file or the like."""
    if isinstance(value, SimpleNamespace | UserDict):
        return True
    if isinstance(value, type | torch.Tensor | torch.nn.Module):
        return False
    if not hasattr(value, "__dict__") and not hasattr(value, "__slots__"):
        return False
    packages = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    if "autosparse" in packages:
        return False
    return dataclasses.is_dataclass(value) or not packages <= sys.stdlib_module_names


def tensors_in(root: Any) -> list[Any]:
    """Return the dense tensors in an object. A nested tensor counts as its components."""
    tensors = []
    for value in reachable(root, _holds_data):
        if isinstance(value, torch.Tensor):
            if value.is_nested:
                tensors.extend(value.unbind())
            elif value.layout is torch.strided:
                tensors.append(value)
    return tensors


def has_sparse_tensors(root: Any) -> bool:
    tensors = (value for value in reachable(root, _holds_data) if isinstance(value, torch.Tensor))
    return any(tensor.layout is not torch.strided for tensor in tensors)


def copy_of(root: Any) -> Any:
    """Return a deep copy that a `forward` may edit freely. Whatever is not data is shared."""
    copies = {}
    for value in reachable(root, _holds_data):
        if isinstance(value, torch.Tensor):  # deepcopy refuses a tensor that autograd has computed
            copies[id(value)] = value.detach().requires_grad_(value.requires_grad).clone()
        elif not isinstance(value, _ALWAYS_COPIED) and not _holds_data(value):
            copies[id(value)] = value
    return copy.deepcopy(root, copies)
