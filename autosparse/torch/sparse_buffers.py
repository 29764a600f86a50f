"""Products with torch's sparse tensors, caught inside the modules that hold them."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from autosparse.autograd import ops
from autosparse.autograd.memo import derived
from autosparse.runtime.torch_tensors import is_transformed

PRODUCTS = (
    torch.sparse.mm,
    torch.mm,
    torch.spmm,
    torch.matmul,
    torch.Tensor.mm,
    torch.Tensor.matmul,
    torch.Tensor.__matmul__,
)


def sparse_tensors_of(module: Any) -> list[Any]:
    held = (*module._buffers.values(), *vars(module).values())
    return [
        t for t in held if isinstance(t, torch.Tensor) and t.layout in (torch.sparse_coo, torch.sparse_csr)
    ]


class SparseProducts(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in PRODUCTS or kwargs or len(args) != 2 or not _covers(*args):
            return function(*args, **(kwargs or {}))
        self.calls += 1
        matrix, X = args
        index, values = coordinates(matrix)
        return ops.gspmm(index, X, values, matrix.shape[0], "mul", "sum", False)


def coordinates(matrix: Any) -> tuple[Any, Any]:
    if matrix.layout is torch.sparse_coo:
        return matrix._indices(), matrix._values()
    pointers, columns = matrix.crow_indices(), matrix.col_indices()

    def expand() -> Any:
        return torch.stack([torch.repeat_interleave(pointers.diff()), columns])

    return derived("coordinates", [columns, pointers], expand), matrix.values()


def _covers(matrix: Any, X: Any) -> bool:
    """Not under a checkpoint, whose second run may come outside the module and must save the same tensors."""
    if is_transformed() or torch._C._autograd._top_saved_tensors_default_hooks(True):
        return False
    if matrix.layout not in (torch.sparse_coo, torch.sparse_csr) or matrix.dim() != 2 or matrix.dense_dim():
        return False
    fits = (
        isinstance(X, torch.Tensor)
        and X.layout is torch.strided
        and X.dim() == 2
        and X.shape[0] == matrix.shape[1]
    )
    return fits and X.dtype == matrix.dtype and X.device == matrix.device and not matrix.requires_grad


def catch_products(module: Any) -> list[Any]:
    """Returns the hooks' handles."""
    return [module.register_forward_pre_hook(_enter), module.register_forward_hook(_leave, always_call=True)]


def _enter(module: Any, args: Any) -> None:
    if not torch.compiler.is_compiling():
        SparseProducts().__enter__()


def _leave(module: Any, args: Any, result: Any) -> None:
    if not torch.compiler.is_compiling() and isinstance(
        torch.overrides._get_current_function_mode(), SparseProducts
    ):
        torch.overrides._pop_mode()


def is_caught(module: Any) -> bool:
    return _enter in module._forward_pre_hooks.values()
