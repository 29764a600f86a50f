"""A compressed weight in a `state_dict`. docs/pruned.md describes the format."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from autosparse.errors import InputError
from autosparse.torch.layer_kernels import Rounded

VERSION = 1
_FIELDS = ("version", "shape", "mask", "values", "scales")


def keys_for(key: str) -> dict[str, str]:
    """Return each field's key in a `state_dict`, given the weight's own.

    The mask takes that one. A model that is not compressed then refuses it for its shape, where a lenient
    loader would pass over unknown keys and leave the layer random.
    """
    return {name: key if name == "mask" else f"{key}.{name}" for name in _FIELDS}


def to_state(weight: Rounded) -> dict[str, Any]:
    is_kept = weight.values != 0
    state = {
        "version": torch.tensor(VERSION),
        "shape": torch.tensor(weight.values.shape),
        "mask": torch.from_numpy(np.packbits(is_kept.numpy(), bitorder="little")),
        "values": weight.values[is_kept],
    }
    return state if weight.scales is None else state | {"scales": weight.scales.clone()}


def from_state(state: Mapping[str, Any], shape: Sequence[int], precision: str | None) -> Rounded:
    """Return the weight in a state, which must be for this shape and precision."""
    if missing := [name for name in _FIELDS[:-1] if name not in state]:
        raise InputError(f"it lacks {', '.join(missing)}")
    if state["version"].tolist() != VERSION:
        raise InputError(
            f"its format is version {state['version'].tolist()}, and not {VERSION}: upgrade autosparse"
        )
    if state["shape"].tolist() != list(shape):
        raise InputError(f"its shape is {state['shape'].tolist()}, and the layer's {list(shape)}")
    mask, values, scales = state["mask"].cpu(), state["values"].detach().cpu(), state.get("scales")
    if (values.dtype == torch.int8) != (precision == "int8"):
        wanted = (
            "int8" if values.dtype == torch.int8 else "bfloat16" if values.dtype == torch.bfloat16 else None
        )
        raise InputError(f"its values are {values.dtype}: compress the model with precision={wanted!r}")

    dense = values.new_zeros(shape)
    if mask.dtype != torch.uint8 or mask.shape != ((dense.numel() + 7) // 8,):
        raise InputError("its mask does not fit its shape")
    is_kept = torch.from_numpy(np.unpackbits(mask.numpy(), count=dense.numel(), bitorder="little").view(bool))
    if values.shape != (is_kept.count_nonzero(),):
        raise InputError("its values do not fit its mask")
    dense.view(-1)[is_kept] = values
    if precision != "int8":
        return Rounded(dense)
    if scales is None or scales.shape != (shape[0],) or (values == -128).any():
        raise InputError("int8 values must be -127 to 127, with a scale for each output")
    return Rounded(dense, scales.detach().to("cpu", torch.float32, copy=True))
