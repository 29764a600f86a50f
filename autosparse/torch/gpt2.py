"""The replacement for a pruned `Conv1D` of transformers. Only a model that has one imports this module."""

from __future__ import annotations

from typing import Any

from transformers.pytorch_utils import Conv1D

from autosparse.torch.linear import LazilyMasked
from autosparse.torch.masks import weight_and_mask


class PrunedConv1D(LazilyMasked, Conv1D):
    original = Conv1D

    def forward(self, x: Any) -> Any:
        weight, mask = weight_and_mask(self)
        result = self.linear(x, weight, mask, self.bias, inputs_first=True)
        return super().forward(x) if result is None else result
