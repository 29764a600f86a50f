"""A layer's arguments as torch takes them: which of them the kernels cover, and what result they give."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from autosparse.backends.cpu.layers.spec import MOST_PIXELS, Geometry
from autosparse.errors import InputError

DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # of the tensors that a kernel reads and writes

_PLAIN = (torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)  # the last two while compiling


def geometry_of(taps: Sequence[int], stride: Any, padding: Any, dilation: Any) -> Geometry:
    """Return the geometry for the arguments of torch's `conv2d`."""
    stride, dilation = _pair(stride), _pair(dilation)
    if padding != "same":
        padding = _pair(0 if padding == "valid" else padding)
        return Geometry(stride, padding, padding, dilation)
    totals = [gap * (count - 1) for gap, count in zip(dilation, taps, strict=True)]
    return Geometry(stride, tuple(n // 2 for n in totals), tuple(n - n // 2 for n in totals), dilation)


def flat_geometry(geometry: Geometry | None) -> list[int]:
    """Return a geometry as an op takes it."""
    return [number for pair in geometry or () for number in pair]


def geometry_from(flat: Sequence[int]) -> Geometry | None:
    return Geometry(*zip(flat[::2], flat[1::2], strict=True)) if flat else None


def empty_result(input: Any, shape: Sequence[int], geometry: Geometry | None, dtype: Any) -> Any:
    """Return a tensor like the product with a weight of this shape, for a compiler."""
    if not geometry:
        return input.new_empty(*input.shape[:-1], shape[0], dtype=dtype)
    return laid_out_like(input, input.new_empty(geometry.result_shape(input.shape, shape), dtype=dtype))


def has_channels_last(tensor: Any) -> bool:
    return not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last)


def laid_out_like(images: Any, result: Any) -> Any:
    """Give a convolution's result its input's memory format, as torch does."""
    is_last = has_channels_last(images)
    return result.contiguous(memory_format=torch.channels_last if is_last else torch.contiguous_format)


def result_dtype(input: Any, bias: Any, shape: Sequence[int], dtype: Any, geometry: Geometry | None) -> Any:
    """Return the dtype that torch gives a product with a weight of this shape, outputs first, and dtype.

    Return None if the kernels do not cover the call.
    """
    if not _fits(input, bias, shape, geometry):
        return None
    if torch.is_autocast_enabled("cpu"):
        return torch.get_autocast_dtype("cpu")
    return dtype if input.dtype == dtype and (bias is None or bias.dtype == dtype) else None


def require_fit(input: Any, bias: Any, shape: Sequence[int], geometry: Geometry | None) -> None:
    """Check an op's arguments, since a recorded graph may be called with any."""
    if not _fits(input, bias, shape, geometry):
        raise InputError(
            f"a layer whose weight has shape {tuple(shape)} cannot take {input.dtype} {tuple(input.shape)}"
        )


def is_recorded() -> bool:
    """Return whether a compiler or a tracer is at work, which sees only ops."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack() > 0


def _fits(input: Any, bias: Any, shape: Sequence[int], geometry: Geometry | None) -> bool:
    """Return whether a kernel can take these. It checks nothing itself."""
    if not _is_plain(input) or (bias is not None and not (_is_plain(bias) and bias.shape == (shape[0],))):
        return False
    sizes = input.shape
    if not geometry:
        return len(shape) == 2 and len(sizes) > 0 and sizes[-1] == shape[1]
    if len(shape) != 4 or len(sizes) not in (3, 4) or sizes[-3] != shape[1]:
        return False
    if min(*geometry.stride, *geometry.dilation) < 1 or min(geometry.before) < 0:
        return False
    outputs = geometry.result_shape(sizes, shape)[-2:]
    return (
        min(*sizes[-2:], *outputs) > 0 and max(sizes[-2] * sizes[-1], outputs[0] * outputs[1]) < MOST_PIXELS
    )


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) in _PLAIN and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and tensor.is_cpu and tensor.dtype in DTYPES


def _pair(numbers: Any) -> tuple[int, ...]:
    listed = tuple(numbers) if isinstance(numbers, Sequence) else (numbers,)
    return listed * 2 if len(listed) == 1 else listed
