"""Multi-head attention whose projections are pruned."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch.nn import functional

from autosparse.torch import masks
from autosparse.torch.linear import PrunedLayer


def attention_with(linear: Callable[[Any, Any, Any], Any]) -> Callable[..., Any]:
    """Return a copy of `multi_head_attention_forward` that only hands its weights to `linear`."""

    def project_apart(query: Any, key: Any, value: Any, *weights_and_biases: Any) -> list[Any]:
        return list(map(linear, (query, key, value), weights_and_biases[:3], weights_and_biases[3:]))

    def project_together(query: Any, key: Any, value: Any, weight: Any, bias: Any) -> list[Any]:
        """A packed weight cannot be split, so each distinct input is multiplied by all of it."""
        of_query = linear(query, weight, bias)
        of_key = of_query if key is query else linear(key, weight, bias)
        of_value = of_key if value is key else linear(value, weight, bias)
        return [whole.chunk(3, -1)[n].contiguous() for n, whole in enumerate((of_query, of_key, of_value))]

    original = functional.multi_head_attention_forward
    names = vars(functional) | {
        "has_torch_function": lambda tensors: False,
        "linear": linear,
        "_in_projection": project_apart,
        "_in_projection_packed": project_together,
    }
    del names["__name__"]  # or the compiler would look for these names in torch's module
    return FunctionType(original.__code__, names, original.__name__, original.__defaults__)


def _project(input: Any, source: tuple[PrunedAttention, Any, str], bias: Any) -> Any:
    """Multiply by the weight that a module of this attention has under a name."""
    attention, owner, name = source
    weight, mask = masks.weight_and_mask(owner, name)
    result = attention.linear(input, weight, mask, bias)
    if result is None:
        dense = getattr(owner, name) if weight is None else masks.masked(weight, mask)
        return functional.linear(input, dense, bias)
    return result


_pruned_attention = attention_with(_project)


class PrunedAttention(PrunedLayer, torch.nn.MultiheadAttention):
    original = torch.nn.MultiheadAttention

    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Any, Any]:
        if query.is_nested and query is key is value and not need_weights:  # from nn.TransformerEncoder
            outputs = [self.forward(x, x, x, need_weights=False)[0] for x in query.unbind()]
            return torch.nested.as_nested_tensor(outputs), None
        if query.is_nested or key.is_nested or value.is_nested:
            options = key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
            return super().forward(query, key, value, *options)
        is_turned = self.batch_first and query.dim() == 3
        if is_turned:  # each only once, so that self-attention still has one tensor
            queries = query.transpose(0, 1)
            keys = queries if key is query else key.transpose(0, 1)
            query, key, value = queries, keys, keys if value is key else value.transpose(0, 1)
        output, weights = _pruned_attention(
            *(query, key, value, self.embed_dim, self.num_heads, (self, self, "in_proj_weight")),
            *(self.in_proj_bias, self.bias_k, self.bias_v, self.add_zero_attn, self.dropout),
            *((self, self.out_proj, "weight"), self.out_proj.bias, self.training),
            *(key_padding_mask, need_weights, attn_mask, not self._qkv_same_embed_dim),
            *((self, self, f"{part}_proj_weight") for part in "qkv"),
            average_attn_weights=average_attn_weights,
            is_causal=is_causal,
        )
        return output.transpose(0, 1) if is_turned else output, weights
