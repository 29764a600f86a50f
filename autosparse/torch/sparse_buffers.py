"""Intercepting products with torch's sparse tensors, inside the modules that multiply by them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from autosparse.ops import OPERATORS
from autosparse.runtime.torch_tensors import is_transformed
from autosparse.torch.ops import Matrix

_AUTOCAST_PRODUCTS = (torch.mm, torch.matmul, torch.Tensor.mm, torch.Tensor.matmul, torch.Tensor.__matmul__)
PRODUCTS = (torch.sparse.mm, torch.spmm, *_AUTOCAST_PRODUCTS)
LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


def is_sparse(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout in LAYOUTS


def holds_sparse_tensors(module: Any) -> bool:
    """Return whether any of a module's own buffers and attributes is a sparse tensor."""
    return any(map(is_sparse, (*module._buffers.values(), *vars(module).values())))


class ProductCallers(TorchFunctionMode):
    """This mode finds the modules whose own code multiplies by a sparse tensor. It leaves hooks on them."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.found: set[Any] = set()
        self._running: list[Any] = []
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
                module.register_forward_pre_hook(self._enter)
                module.register_forward_hook(self._leave, always_call=True)

    def _enter(self, module: Any, args: Any) -> None:
        self._running.append(module)

    def _leave(self, module: Any, args: Any, result: Any) -> None:
        self._running.pop()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in PRODUCTS and args and is_sparse(args[0]):
            self.found.update(self._running[-1:])
        return function(*args, **(kwargs or {}))


class SparseProducts(TorchFunctionMode):
    """While this mode is active, sparse-by-dense products run on the kernels."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in PRODUCTS or kwargs or len(args) != 2 or not _covers(*args):
            return function(*args, **(kwargs or {}))
        matrix, X = args
        values = values_of(matrix)
        if torch.is_autocast_enabled(X.device.type):
            if function not in _AUTOCAST_PRODUCTS:  # their result's dtype depends on the layout and device
                return function(*args)
            values, X = _autocast(values), _autocast(X)
        if values.dtype != X.dtype:
            return function(*args)
        (rows, cols), pattern = matrix.shape, pattern_of(matrix)
        by_columns = matrix.layout is torch.sparse_csc
        entries = Matrix(pattern, cols, rows).T if by_columns else Matrix(pattern, rows, cols)
        return entries.apply(OPERATORS["spmm"].bind(1).json, values, X)


def _autocast(tensor: Any) -> Any:
    if not tensor.is_floating_point() or tensor.dtype is torch.float64:
        return tensor
    return tensor.to(torch.get_autocast_dtype(tensor.device.type))


def pattern_of(matrix: Any) -> list[Any]:
    """Return a sparse tensor's pattern as the op takes it. For CSC, that is the pattern of the transpose."""
    if matrix.layout is torch.sparse_coo:
        return [matrix._indices()]
    if matrix.layout is torch.sparse_csc:
        return [matrix.ccol_indices(), matrix.row_indices()]
    return [matrix.crow_indices(), matrix.col_indices()]


def values_of(matrix: Any) -> Any:
    return matrix._values() if matrix.layout is torch.sparse_coo else matrix.values()


def _covers(matrix: Any, X: Any) -> bool:
    """Return whether the kernels can serve this product.

    They cannot under a checkpoint, whose second run may come outside the module and must save the same
    tensors.
    """
    if is_transformed() or torch._C._autograd._top_saved_tensors_default_hooks(True):
        return False
    if not is_sparse(matrix) or matrix.dim() != 2 or matrix.dense_dim():
        return False
    fits = (
        isinstance(X, torch.Tensor)
        and X.layout is torch.strided
        and not X.is_nested
        and X.dim() == 2
        and X.shape[0] == matrix.shape[1]
    )
    return fits and X.device == matrix.device and not matrix.requires_grad


def intercept_products(module: Any) -> None:
    """Wrap the module's `forward` in `SparseProducts`. Hooks would leave it on after a KeyboardInterrupt."""
    module.forward = update_wrapper(partial(_forward, module.forward), module.forward)


def stop_intercepting(module: Any) -> None:
    [original] = vars(module).pop("forward").args
    if original != module.forward:  # the module had one of its own
        module.forward = original


def _forward(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    with SparseProducts():
        return forward(*args, **kwargs)


def is_intercepted(module: Any) -> bool:
    forward = vars(module).get("forward")
    return isinstance(forward, partial) and forward.func is _forward
