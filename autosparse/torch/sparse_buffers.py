"""Intercepting products with torch's sparse tensors, inside the modules that hold them."""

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


def sparse_tensors_of(module: Any) -> list[Any]:
    """Return the COO and CSR tensors among a module's own buffers and attributes."""
    held = (*module._buffers.values(), *vars(module).values())
    return [
        t for t in held if isinstance(t, torch.Tensor) and t.layout in (torch.sparse_coo, torch.sparse_csr)
    ]


class SparseProducts(TorchFunctionMode):
    """While this mode is active, sparse-by-dense products run on the kernels."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in PRODUCTS or kwargs or len(args) != 2 or not _covers(*args):
            return function(*args, **(kwargs or {}))
        matrix, X = args
        pattern, values = _parts(matrix)
        if torch.is_autocast_enabled(X.device.type):
            if function not in _AUTOCAST_PRODUCTS:  # their result's dtype depends on the layout and device
                return function(*args)
            values, X = _autocast(values), _autocast(X)
        if values.dtype != X.dtype:
            return function(*args)
        return Matrix(pattern, *matrix.shape).apply(OPERATORS["spmm"].bind(1).json, values, X)


def _autocast(tensor: Any) -> Any:
    if not tensor.is_floating_point() or tensor.dtype is torch.float64:
        return tensor
    return tensor.to(torch.get_autocast_dtype(tensor.device.type))


def _parts(matrix: Any) -> tuple[list[Any], Any]:
    """Return a sparse tensor's pattern, as the op takes it, and its values."""
    if matrix.layout is torch.sparse_coo:
        return [matrix._indices()], matrix._values()
    return [matrix.crow_indices(), matrix.col_indices()], matrix.values()


def _covers(matrix: Any, X: Any) -> bool:
    """Return whether the kernels can serve this product.

    They cannot under a checkpoint, whose second run may come outside the module and must save the same
    tensors.
    """
    if is_transformed() or torch._C._autograd._top_saved_tensors_default_hooks(True):
        return False
    if matrix.layout not in (torch.sparse_coo, torch.sparse_csr) or matrix.dim() != 2 or matrix.dense_dim():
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


def _forward(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    with SparseProducts():
        return forward(*args, **kwargs)


def is_intercepted(module: Any) -> bool:
    forward = vars(module).get("forward")
    return isinstance(forward, partial) and forward.func is _forward
