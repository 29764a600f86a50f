"""The op for a pruned layer of which no gradient is needed. It runs on the layer kernels.

The dense weight stays the only source of truth. Its packed form is used again only if it has not changed.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from torch.utils.weak import WeakIdKeyDictionary

from autosparse.backends.cpu.layers.spec import Geometry
from autosparse.backends.cpu.layers.witness import Witness
from autosparse.runtime.torch_tensors import torch_to_numpy
from autosparse.torch.layer_calls import (
    DTYPES,
    empty_result,
    flat_geometry,
    geometry_from,
    is_recorded,
    require_fit,
    result_dtype,
)
from autosparse.torch.layer_kernels import MAX_DENSITY, DenseKernel, Product, Rounded, SparseKernel
from autosparse.torch.library import define, has_no_gradient, is_exporting
from autosparse.torch.masks import density_of, masked
from autosparse.torch.memo import version_of

_PER_STORAGE = 4

_by_storage: Any = WeakIdKeyDictionary()
_lock = threading.Lock()


def multiply(
    input: Any, weight: Any, mask: Any, bias: Any, geometry: Geometry | None, inputs_first: bool, frozen: bool
) -> Any:
    """Return the layer's result, or None if it needs a gradient or the kernels do not cover the call."""
    needs_gradient = torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in (input, weight, mask, bias)
    )
    is_exported = torch.compiler.is_compiling() and is_exporting()
    if needs_gradient or weight.dtype not in DTYPES or not weight.is_cpu or is_exported:
        return None
    if mask is not None and (mask.shape != weight.shape or not mask.is_cpu):
        return None
    if (dtype := result_dtype(input, bias, _shape(weight, inputs_first), weight.dtype, geometry)) is None:
        return None
    if is_recorded():
        return tiled_layer(input, weight, mask, bias, flat_geometry(geometry), inputs_first, dtype, frozen)
    return _product(weight, mask, inputs_first, dtype, frozen).run(input, bias, geometry, None, dtype)


@define(
    "(Tensor X, Tensor weight, Tensor? mask, Tensor? bias, int[] geometry, bool inputs_first, "
    "ScalarType dtype, bool frozen) -> Tensor",
    lambda X, weight, mask, bias, geometry, inputs_first, dtype, frozen: empty_result(
        X, _shape(weight, inputs_first), geometry_from(geometry), dtype
    ),
)
def tiled_layer(
    X: Any, weight: Any, mask: Any, bias: Any, geometry: Any, inputs_first: bool, dtype: Any, frozen: bool
) -> Any:
    require_fit(X, bias, _shape(weight, inputs_first), geometry_from(geometry))
    return _product(weight, mask, inputs_first, dtype, frozen).run(
        X, bias, geometry_from(geometry), None, dtype
    )


has_no_gradient(tiled_layer)


def _shape(weight: Any, inputs_first: bool) -> Any:
    return weight.shape[::-1] if inputs_first else weight.shape


class _Packed:
    """A product, with the means to tell whether its weight and mask are still the same."""

    def __init__(self, product: Product, weight: Any, mask: Any) -> None:
        self.product, self._versions = product, None
        cells = np.flatnonzero(((weight if mask is None else mask) != 0).numpy())
        self._witnesses = [Witness(torch_to_numpy("weight", weight), cells, is_whole=mask is None)]
        if mask is not None:
            self._witnesses.append(Witness(torch_to_numpy("mask", mask), cells, is_whole=True))

    def is_of(self, tensors: Sequence[Any], frozen: bool) -> bool:
        """Return whether nothing has changed. If `frozen`, torch's version counters are proof of that."""
        versions: Any = list(map(version_of, tensors)) if frozen and not tensors[0].is_inference() else None
        if versions and versions == self._versions:
            return True
        for witness, tensor in zip(self._witnesses, tensors, strict=True):
            elements = tensor.resolve_neg().contiguous()
            if not witness.matches(elements.data_ptr()):
                return False
        self._versions = versions
        return True


def _product(weight: Any, mask: Any, inputs_first: bool, dtype: Any, frozen: bool) -> Product:
    """Return the product for the weight as it is now, rounded to `dtype`."""
    tensors = [weight] if mask is None else [weight, mask]
    kinds = [(tensor.storage_offset(), tensor.shape, tensor.dtype) for tensor in tensors]
    place = *kinds, mask is None or mask.data_ptr(), inputs_first, dtype
    with _lock:
        if (kept := _by_storage.get(storage := weight.untyped_storage())) is None:
            kept = _by_storage[storage] = LRUCache[Hashable, _Packed](_PER_STORAGE)
        packed = kept.get(place)
    if packed and packed.is_of(tensors, frozen):
        return packed.product

    weight, mask = weight.detach(), None if mask is None else mask.detach()
    dense = masked(weight, mask).to(dtype)
    dense = dense.T if inputs_first else dense
    if density_of(weight, mask) > MAX_DENSITY:
        return Product(DenseKernel(Rounded(dense)))
    packed = _Packed(Product(SparseKernel.of(Rounded(dense.contiguous()))), weight, mask)
    with _lock:
        kept[place] = packed
    return packed.product
