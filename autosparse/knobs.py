"""Knobs, and the configs that give each one a value.

>>> Config(format="bsr", block_rows=4).replace(block_cols=2)
Config(format='bsr', block_rows=4, block_cols=2)
"""

from __future__ import annotations

from collections.abc import Callable, ItemsView, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from autosparse.errors import InputError

Value = int | bool | str


class Config(Mapping[str, Any]):
    """A format with a schedule: an immutable mapping from knob names to values."""

    __module__ = "autosparse"  # so that pickles name only what is public

    def __init__(self, values: Mapping[str, Value] | None = None, /, **more: Value) -> None:
        self._values: dict[str, Value] = {"format": "csr", **(values or {}), **more}
        self._hash = hash(frozenset(self._values.items()))

    def get(self, name: str, default: Any = None) -> Any:
        return self._values.get(name, default)

    def items(self) -> ItemsView[str, Any]:
        return self._values.items()

    @property
    def format(self) -> str:
        return self["format"]

    def replace(self, **changes: Value) -> Config:
        return Config(self, **changes)

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self._values == (other._values if isinstance(other, Config) else other)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the values, since the hash of a string differs between processes."""
        return Config, (self._values,)

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value!r}' for name, value in self._values.items())})"


@dataclass(frozen=True)
class Knob:
    """One choice in a config.

    Both functions see the workload and the knobs chosen before. `applies` says whether the knob
    means anything there, and `fit` gives the nearest value that works. Configs that would run the
    same code thereby become equal, so none is measured twice.
    """

    name: str
    values: Sequence[Value]
    default: Value
    applies: Callable[[Any], bool] = lambda partial_config: True
    fit: Callable[[Any, Any], Value] = lambda value, partial_config: value
    relevance: float = 1.0  # less for a knob that seldom matters, on which a search then spends few trials

    def checked(self, value: object) -> Value:
        """Return the value as a plain Python one, or raise `InputError` if the knob does not allow it."""
        if isinstance(value, np.generic):
            value = value.item()
        if not isinstance(value, Value) or type(value) is not type(self.default) or value not in self.values:
            values = self.values
            legal = f"{values[0]} to {values[-1]}" if isinstance(values, range) else f"one of {list(values)}"
            raise InputError(f"{self.name} must be {legal}, got {value!r}")
        return value

    def encode(self, value: Value) -> float:
        """Return the value as the cost model sees it."""
        return float(self.values.index(value) if isinstance(value, str) else value)
