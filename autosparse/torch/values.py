"""Values that autograd or a compiler follows."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from autosparse.dtypes import numpy_dtype
from autosparse.errors import InputError
from autosparse.matrix.pattern import Pattern
from autosparse.ops.fill_empty_rows import FillEmptyRows
from autosparse.ops.structural import Launcher
from autosparse.runtime.gpu_arrays import GpuArray, as_array
from autosparse.runtime.values import Values, require_entries
from autosparse.torch.library import define, gradient_of, is_exporting
from autosparse.torch.memo import version_of

_CHANGED = (
    "A holds a copy of values that have changed since: call with_values again at each step, "
    "or give it values.detach() to keep the old ones"
)


class TracedValues(Values):
    """A private torch tensor. While a compiler traces it has no contents, so they are read only when needed.

    If it was copied from a parameter, `source` is that parameter and `snapshot` what it then held. Once the
    two differ, as after an optimizer's step, every use is refused.
    """

    def __init__(
        self, tensor: Any, source: Any = None, snapshot: Any = None, version: Hashable = None
    ) -> None:
        """`version` is that of a parameter on a GPU, at the time of the snapshot."""
        self.tensor, self.source, self.snapshot, self._version = tensor, source, snapshot, version
        self.in_torch, self.is_absent, self.attachments = True, False, {}
        self.is_complex = tensor.is_complex()

    @property
    def array(self) -> np.ndarray | GpuArray:
        return as_array("values", self.current().detach())

    @property
    def dtype(self) -> np.dtype:
        return numpy_dtype(self.tensor.dtype)

    @property
    def features(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape[1:])

    @property
    def is_on_gpu(self) -> bool:  # type: ignore[override]
        return self.tensor.is_cuda

    @property
    def target(self) -> str:
        return f"cuda:{self.tensor.get_device()}" if self.tensor.is_cuda else "cpu"

    def current(self) -> Any:
        """Return the tensor, unless its parameter has changed. A compiled graph checks that at each run."""
        if self.source is None:
            return self.tensor
        if torch.compiler.is_compiling():
            return current_values(self.tensor, _elements(self.source), self.snapshot)
        now = _elements(self.source)
        may_wait = self._version is None or version_of(now) != self._version
        _require_unchanged(now, self.snapshot, may_wait)
        return self.tensor

    def for_caller(self, nnz: int) -> Any:
        return self.current().clone()

    def astype(self, dtype: np.dtype, nnz: int) -> Values:
        return self._holding(self.tensor.to(getattr(torch, dtype.name)))

    def take(self, entries: np.ndarray) -> Values:
        return self._holding(self.tensor[torch.from_numpy(entries)])

    def moved_by(self, formula: Any, passes: Launcher, pattern: Pattern) -> tuple[Any, ...]:
        """The entries' numbers are moved in place of the values, and show where each has gone."""
        pattern, numbers, empty = FillEmptyRows(pattern.nnz).run(passes, pattern, np.arange(pattern.nnz))
        default = self.tensor.new_tensor(formula.default).expand(1, *self.features)
        values = self._holding(torch.cat([self.tensor, default])).take(numbers)
        return pattern, values, torch.from_numpy(empty).to(self.tensor.device)

    def _holding(self, tensor: Any) -> TracedValues:
        return TracedValues(tensor, self.source, self.snapshot, self._version)


def traced_copy(values: Any, nnz: int, source: Any) -> TracedValues:
    """Copy a user's values, which are `source` or were taken out of it."""
    require_entries(values.shape, nnz)
    copy = values.clone(memory_format=torch.contiguous_format)
    if not _is_parameter(source):
        return TracedValues(copy)
    snapshot = copy.detach() if source is values else _elements(source).clone()
    has_version = values.is_cuda and not torch.compiler.is_compiling()
    return TracedValues(copy, source, snapshot, version_of(_elements(source)) if has_version else None)


def _is_parameter(tensor: Any) -> bool:
    """Return whether an optimizer may change the tensor's memory. A sparse tensor may share a parameter's."""
    if not tensor.requires_grad or not torch.is_grad_enabled() or is_exporting():
        return False
    base = tensor if tensor._base is None else tensor._base
    return tensor.layout is not torch.strided or base.is_leaf


def _elements(tensor: Any) -> Any:
    tensor = tensor.detach()
    if tensor.layout is torch.strided:
        return tensor
    return tensor._values() if tensor.layout is torch.sparse_coo else tensor.values()


def _require_unchanged(now: Any, before: Any, may_wait: bool) -> None:
    """Compare contents, since an edit through `.data` leaves no other sign.

    Where the host is not to wait for the GPU's answer, a difference is a device-side assertion.
    """
    if (now.shape, now.dtype, now.device) != (before.shape, before.dtype, before.device):
        raise InputError(_CHANGED)
    if not may_wait:
        both_nan = now.isnan() & before.isnan()
        torch._assert_async(((now == before) | both_nan).all(), _CHANGED)
    elif not (torch.equal(now, before) or torch.allclose(now, before, 0, 0, equal_nan=True)):
        raise InputError(_CHANGED)


@define(
    "(Tensor values, Tensor source, Tensor snapshot) -> Tensor",
    lambda values, source, snapshot: values.new_empty(values.shape),
)
def current_values(values: Any, source: Any, snapshot: Any) -> Any:
    _require_unchanged(source, snapshot, may_wait=not source.is_cuda)
    return values.clone()


@gradient_of(current_values)
def _current_values(wanted: set[str], G: Any, *arguments: Any) -> dict[str, Any]:
    return {"values": G}
