"""Generated matrices, named like "gen:rmat:scale=14,seed=1"."""

import inspect
import math
import re

import numpy as np

from autosparse.errors import InputError
from autosparse.matrix.entries import Entries, in_row_order
from autosparse.matrix.io.families import FAMILIES
from autosparse.matrix.pattern import Pattern

PREFIX = "gen:"


def generate(name: str) -> Entries:
    """Return the matrix that a name describes, with standard normal float32 values."""
    family, *settings = re.split("[:,]", name.removeprefix(PREFIX))
    if family not in FAMILIES:
        raise InputError(f"unknown generator {family!r}: choose from {', '.join(FAMILIES)}")
    options = {**inspect.getfullargspec(FAMILIES[family]).kwonlydefaults, "seed": 0}  # type: ignore[dict-item]
    for key, _, text in (setting.strip().partition("=") for setting in settings if setting):
        if key not in options:
            raise InputError(f"{PREFIX}{family} has no option {key!r}: choose from {', '.join(options)}")
        options[key] = _parsed(key, text, type(options[key]))
    rng = np.random.default_rng(options.pop("seed"))
    matrix = FAMILIES[family](rng, **options)
    pattern = Pattern.from_csr(matrix.indptr, matrix.indices, matrix.shape)
    return in_row_order(Entries(pattern, rng.standard_normal(pattern.nnz, np.float32)))


def _parsed(key: str, text: str, kind: type) -> float:
    try:
        value = kind(text)
    except ValueError:
        raise InputError(
            f"{key} must be {'an integer' if kind is int else 'a number'}, got {text!r}"
        ) from None
    least = 1 if kind is int and key != "seed" else 0
    if not least <= value < math.inf:
        raise InputError(f"{key} must be at least {least}, got {value}")
    return value
