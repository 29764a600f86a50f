"""The replacements for the `Conv1D` of transformers. Only a model that has one imports this module."""

from __future__ import annotations

from typing import Any

from transformers.pytorch_utils import Conv1D

from autosparse.torch.linear import LazilyMasked
from autosparse.torch.masks import weight_and_mask
from autosparse.torch.packed_weight import multiply


class PrunedConv1D(LazilyMasked, Conv1D):
    original = Conv1D

    def forward(self, x: Any) -> Any:
        weight, mask = weight_and_mask(self)
        result = self.linear(x, weight, mask, self.bias, inputs_first=True)
        return super().forward(x) if result is None else result


class PackedConv1D(Conv1D):
    """It goes straight to a compressed weight's kernel, without reshaping the input and the result."""

    shortcut_of = Conv1D

    def forward(self, x: Any) -> Any:
        result = multiply(x, self._parameters.get("weight"), self.bias, None, True)
        return super().forward(x) if result is NotImplemented else result
