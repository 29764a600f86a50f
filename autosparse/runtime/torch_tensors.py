"""Dense torch tensors as operands. torch is never imported here: whoever has a tensor has done so."""

import sys
from typing import Any

import numpy as np

from autosparse.dtypes import name_of, numpy_dtype
from autosparse.errors import InputError, InputTypeError


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_sparse_torch(value: Any) -> bool:
    return is_torch(value) and value.layout is not sys.modules["torch"].strided


def is_compiling() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_compiling()


def is_transformed() -> bool:
    """Return whether torch.func or forward mode is at work. The ops would lose their tangents."""
    torch = sys.modules["torch"]
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def is_traced(*values: Any) -> bool:
    """Return whether autograd tracks any of these, or torch is compiling."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    for value in values:
        if value is None or type(value) is np.ndarray:  # torch's isinstance is slow
            continue
        if isinstance(value, torch.Tensor) and (
            (value.requires_grad and torch.is_grad_enabled()) or torch.compiler.is_compiling()
        ):
            return True
    return False


def plain_address(torch: Any, tensor: Any) -> int:
    """Where a tensor's elements are, if it is no more than memory on the CPU. Otherwise 0."""
    if type(tensor) is not torch.Tensor or tensor.requires_grad or not tensor.is_cpu or tensor.is_neg():
        return 0
    try:
        return 0 if torch.autograd.forward_ad._current_level >= 0 else tensor.data_ptr()
    except RuntimeError:  # it is sparse, or stands for another tensor
        return 0


def is_plain(value: Any) -> bool:
    """Return whether it is a torch tensor of real numbers that a kernel can read as it is."""
    torch = sys.modules.get("torch")
    return bool(torch and plain_address(torch, value) and value.is_contiguous() and not value.is_complex())


def refuse_gradient(name: str, tensor: Any) -> None:
    torch = sys.modules["torch"]
    needs_gradient = tensor.requires_grad and torch.is_grad_enabled()
    if needs_gradient or torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise InputError(
            f"{name} requires a gradient, which autosparse gives only in backward mode, and not from an "
            f"exported kernel: pass {name}.detach(), or call under torch.no_grad()"
        )


def torch_to_numpy(name: str, tensor: Any) -> np.ndarray:
    torch = sys.modules["torch"]
    refuse_gradient(name, tensor)
    try:
        if tensor.dtype is torch.bfloat16:
            return torch_to_numpy(name, tensor.view(torch.float16)).view(numpy_dtype("bfloat16"))
        if plain_address(torch, tensor) and not tensor.is_conj():
            dlpack = torch.utils.dlpack  # the tensor's own numpy() would forbid its owner ever to resize it
            return dlpack.from_dlpack(dlpack.to_dlpack(tensor)).numpy()
        return tensor.numpy()
    except (TypeError, RuntimeError, BufferError):
        kind = f"{tensor.dtype}, {tensor.layout}, on {tensor.device}"
        raise InputTypeError(
            f"{name} must be a dense CPU tensor of a dtype that NumPy has, got {kind}"
        ) from None


def numpy_to_torch(array: np.ndarray) -> Any:
    torch = sys.modules["torch"]
    if name_of(array.dtype) == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
