"""The knobs of a layer's kernels: their usual values, their search spaces and the schedules they give."""

from __future__ import annotations

import json
import tomllib
from typing import Any

import numpy as np

from autosparse.backends.base import SEARCH_SPACES
from autosparse.backends.codegen import cache
from autosparse.backends.cpu.layers.layout import SLICE, WORD
from autosparse.backends.cpu.layers.spec import PER_WORD
from autosparse.hardware.devices import Cpu
from autosparse.knobs import Config, Value

FEW_TOKENS = 16

_MOST_BLOCK_FILL = 1.4  # values stored for each entry. Blocks save the unpacks, which are a third of the work
_LOOKUP_TOKENS = {"int8": 16, "bfloat16": 7, "float32": 5}


def usual_config(matrix: np.ndarray) -> Config:
    """Return the config for a weight that has not been tuned."""
    precision = matrix.dtype.name
    return Config(
        format="tiles",
        blocks=_has_blocks(matrix),
        chunk_rows=256,
        panel=128 if precision == "float32" else 256,
        vectors=4,
        group_rows=4 if precision == "int8" else 2,
        lookup_tokens=_LOOKUP_TOKENS[precision],
        prefetch=16,
    )


def _has_blocks(matrix: np.ndarray) -> bool:
    """Return whether the entries lie mostly in whole words, as after pruning in 1x4 blocks."""
    per_word = WORD // matrix.itemsize
    is_kept = np.ascontiguousarray(matrix[:, : matrix.shape[1] // per_word * per_word] != 0)
    words = np.count_nonzero(is_kept.view(f"u{per_word}"))
    return per_word > 1 and bool(words * per_word <= _MOST_BLOCK_FILL * np.count_nonzero(is_kept))


def remembered(key: str) -> Config | None:
    """Return the config that tuning found for weights of this kind."""
    choices = cache.is_cached(key) and json.loads(cache.cached(key, lambda: b"null"))
    return Config(choices) if choices else None


def remember(key: str, config: Config) -> None:
    cache.forget(key)
    cache.cached(key, lambda: json.dumps(dict(config)).encode())


def search_space(precision: str) -> dict[str, list[Value]]:
    """Return the values that tuning may try for each knob."""
    return tomllib.loads((SEARCH_SPACES / "layers" / f"{precision}.toml").read_text())["knobs"]


def band_schedule(device: Cpu, precision: str, config: Config) -> dict[str, Any]:
    """Return the fields of the spec for many tokens."""
    lanes = _widest_lanes(device, precision)
    return _with_tokens_in_lanes(device, lanes, config["vectors"], config["group_rows"])


def short_schedule(device: Cpu, precision: str, config: Config, tokens: int) -> dict[str, Any]:
    """Return the fields of the spec for `FEW_TOKENS` or fewer."""
    lanes = _widest_lanes(device, precision)
    if tokens <= config["lookup_tokens"] and device.widest("permute_bytes") == 32 * lanes == 32 * SLICE:
        return {"looks_up": True, "lanes": SLICE, "band": FEW_TOKENS}
    lanes = min(lanes, FEW_TOKENS // PER_WORD[precision])
    return _with_tokens_in_lanes(device, lanes, FEW_TOKENS // lanes, 4)


def _with_tokens_in_lanes(device: Cpu, lanes: int, vectors: int, group_rows: int) -> dict[str, Any]:
    group_rows = min(group_rows, device.registers // 2 // vectors)  # the other half holds the operand
    return {"looks_up": False, "lanes": lanes, "band": lanes * vectors, "group_rows": group_rows}


def _widest_lanes(device: Cpu, precision: str) -> int:
    if precision == "int8":
        return (device.widest("int8_dot") or min(device.vector_bits, 256)) // 32
    return device.vector_bits // 32
