"""A weight in one precision, with the two kernels that can multiply by it: autosparse's and torch's."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from autosparse.backends.cpu.layers.spec import INT8_LIMIT, LEAST_PEAK, Call, Geometry
from autosparse.backends.cpu.layers.weight import LayerWeight
from autosparse.dtypes import numpy_dtype
from autosparse.hardware.devices import host_cpu
from autosparse.hardware.threads import allowed_threads
from autosparse.knobs import Config
from autosparse.runtime.arrays import Recycler
from autosparse.runtime.torch_tensors import numpy_to_torch, torch_to_numpy
from autosparse.torch.layer_calls import laid_out_like

MAX_DENSITY = 0.35  # above about this, a dense float32 product is faster

ACTIVATIONS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
}

_MAX_INT8_DENSITY = 0.55
_REMEMBERED_SHAPES = 64
_RECYCLED_BYTES = range(4 << 20, 256 << 20)
_CPU = torch.device("cpu")

_results = Recycler()


class Rounded(NamedTuple):
    """A dense weight with its outputs first. An int8 one has a scale for each of them."""

    values: Any
    scales: Any = None

    @classmethod
    def of(cls, weight: Any, precision: str | None) -> Rounded:
        weight = weight.detach().contiguous()
        if precision == "int8":
            values, scales = quantised(weight.flatten(1))
            return cls(values.view(weight.shape), scales.view(-1))
        return cls(weight.to(torch.bfloat16 if precision else weight.dtype, copy=True))

    def to(self, dtype: Any) -> Any:
        """Return the numbers that it stands for, in a new tensor."""
        if self.scales is None:
            return self.values.to(dtype, copy=True)
        return (self.values.flatten(1) * self.scales[:, None]).view(self.values.shape).to(dtype)


def quantised(rows: Any) -> tuple[Any, Any]:
    """Return each row as int8, and a column of their scales. That of a row which is not finite is NaN."""
    peaks = rows.abs().amax(1, keepdim=True).float().clamp_min_(LEAST_PEAK)
    scales = (peaks / INT8_LIMIT).nan_to_num_(math.nan, math.nan)
    return (rows / scales).round_().to(torch.int8), scales


class SparseKernel:
    """Its methods take plain CPU tensors of the right shapes, and return one of `dtype`."""

    kind = "sparse"

    def __init__(self, packed: LayerWeight, dtype: Any) -> None:
        self.packed, self._dtype = packed, dtype
        self._programs: dict[Any, tuple[Callable[..., None], Callable[[], Any]]] = {}

    @classmethod
    def of(cls, weight: Rounded) -> SparseKernel:
        values, scales = weight
        array = torch_to_numpy("weight", values.float() if values.dtype == torch.float16 else values)
        scales = None if scales is None else scales.numpy()
        return cls(LayerWeight.of(array, scales, host_cpu(), allowed_threads()), values.dtype)

    def with_config(self, config: Config) -> SparseKernel:
        return SparseKernel(self.packed.with_config(config), self._dtype)

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes

    def weight(self) -> Rounded:
        values, scales = numpy_to_torch(np.ascontiguousarray(self.packed.values())), self.packed.scales
        return Rounded(values.to(self._dtype), None if scales is None else torch.from_numpy(scales))

    def run(
        self, input: Any, bias: Any, geometry: Geometry | None, activation: str | None, dtype: Any
    ) -> Any:
        """Compute a linear layer, or a convolution if its geometry is given."""
        key = input.shape, input.dtype, None if bias is None else bias.dtype, geometry, activation, dtype
        program, new_result = self._programs.get(key) or self._prepare(key)
        operand, result = input.resolve_neg().contiguous(), new_result()
        if bias is None:
            program(((operand.data_ptr(), 0), (result.data_ptr(), 0)))
        else:
            bias = bias.resolve_neg().contiguous()
            program(((bias.data_ptr(), 0), (operand.data_ptr(), 0), (result.data_ptr(), 0)))
        return laid_out_like(input, result) if geometry else result

    def _prepare(self, key: tuple[Any, ...]) -> tuple[Callable[..., None], Callable[[], Any]]:
        shape, operand, bias, geometry, activation, result = key
        packed, call = self.packed, Call(_name(operand), _name(result), bias and _name(bias), activation)
        if geometry:
            stages, shape = (
                packed.convolution(call, shape, geometry),
                geometry.result_shape(shape, packed.shape),
            )
        else:
            stages, shape = packed.linear(call, math.prod(shape[:-1])), (*shape[:-1], packed.shape[0])
        if len(self._programs) >= _REMEMBERED_SHAPES:
            self._programs.clear()
        self._programs[key] = prepared = packed.program(stages), _allocator(shape, result)
        return prepared


class DenseKernel:
    """It has the methods of `SparseKernel`, and rounds as that does. torch has no such int8 convolution."""

    kind = "dense"

    def __init__(self, weight: Rounded) -> None:
        self._weight = weight

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._weight if tensor is not None)

    def weight(self) -> Rounded:
        return self._weight

    def run(
        self, input: Any, bias: Any, geometry: Geometry | None, activation: str | None, dtype: Any
    ) -> Any:
        values, scales = self._weight
        if scales is not None and not geometry:
            tokens, token_scales = quantised(input.reshape(-1, input.shape[-1]))
            # torch misreads the strides of a transposed column, and gives garbage.
            columns = values.T if values.shape[1] > 1 else values.view(1, -1)
            result = torch._int_mm(tokens, columns).float().mul_(scales).mul_(token_scales)
            result = (result if bias is None else result.add_(bias)).view(*input.shape[:-1], len(values))
        else:
            values = values if scales is None else self._weight.to(dtype)
            input, bias = input.to(values.dtype), None if bias is None else bias.to(values.dtype)
            if geometry:
                images, (stride, before, after, dilation) = input, geometry
                if before != after:
                    input = functional.pad(input, (0, after[1] - before[1], 0, after[0] - before[0]))
                result = laid_out_like(
                    images, functional.conv2d(input, values, bias, stride, before, dilation)
                )
            else:
                result = functional.linear(input, values, bias)
        return ACTIVATIONS[activation](result).to(dtype)


Kernel = SparseKernel | DenseKernel


def usual_kernel(weight: Rounded) -> Kernel:
    """Return the kernel that is usually faster at the weight's density."""
    limit = MAX_DENSITY if weight.scales is None else _MAX_INT8_DENSITY
    is_sparse = weight.values.count_nonzero() <= limit * weight.values.numel()
    # Without AVX-512 VNNI, torch multiplies int8 matrices by plain loops.
    lacks_dense = weight.scales is not None and host_cpu().widest("int8_dot") < 512
    return SparseKernel.of(weight) if is_sparse or lacks_dense else DenseKernel(weight)


class Product:
    """The kernel that multiplies by one weight. Tuning exchanges it for a faster one."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def run(self, *arguments: Any) -> Any:
        if (seconds := _SECONDS.get()) is None:
            return self.kernel.run(*arguments)
        start = time.perf_counter()
        result = self.kernel.run(*arguments)
        seconds[self] = seconds.get(self, 0) + time.perf_counter() - start
        return result


_SECONDS: ContextVar[dict[Product, float] | None] = ContextVar("seconds", default=None)


@contextmanager
def timing_products() -> Iterator[dict[Product, float]]:
    """Add up the seconds that each product takes in this block."""
    token = _SECONDS.set(seconds := dict[Product, float]())
    try:
        yield seconds
    finally:
        _SECONDS.reset(token)


def _allocator(shape: tuple[int, ...], dtype: Any) -> Callable[[], Any]:
    """Return a function that makes results. malloc would fault the pages of large ones in anew."""
    if math.prod(shape) * dtype.itemsize not in _RECYCLED_BYTES:
        return partial(torch.empty, *shape, dtype=dtype, device=_CPU)
    return lambda: numpy_to_torch(_results.empty(shape, numpy_dtype(dtype)))


def _name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")
