"""The replacement for a pruned `nn.Conv2d`."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from autosparse.runtime.torch_tensors import is_transformed
from autosparse.torch import tiled
from autosparse.torch.layer_calls import DTYPES, geometry_of, has_channels_last
from autosparse.torch.linear import LazilyMasked
from autosparse.torch.masks import weight_and_mask


class PrunedConv2d(LazilyMasked, torch.nn.Conv2d):
    """It runs as before where a gradient is needed."""

    original, dtypes = torch.nn.Conv2d, DTYPES

    def forward(self, input: Any) -> Any:
        weight, mask = weight_and_mask(self)
        if weight is None or is_transformed():
            return super().forward(input)
        padded, padding = input, self.padding
        if self.padding_mode != "zeros":
            padded, padding = (
                functional.pad(input, self._reversed_padding_repeated_twice, self.padding_mode),
                0,
            )
        geometry = geometry_of(weight.shape[2:], self.stride, padding, self.dilation)
        result = tiled.multiply(padded, weight, mask, self.bias, geometry, False, self.frozen)
        if result is None:
            return super().forward(input)
        return (
            result.contiguous(memory_format=torch.channels_last)
            if has_channels_last(weight) and result.dim() == 4
            else result
        )
