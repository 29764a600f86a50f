"""ELL: all rows padded to one length, so that the inner loop always runs as often."""

from dataclasses import dataclass

import numpy as np

from autosparse.formats.sell import Sell
from autosparse.matrix.features import Features


@dataclass(frozen=True)
class Ell(Sell):
    name = "ell"
    levels = ("dense", "dense", "dense", "singleton")
    orders = ("natural",)
    paneled = False  # every piece of a row would be padded to the longest

    def slice_lengths(self, row_lengths: np.ndarray) -> np.ndarray:
        return np.full(len(row_lengths) // self.slice_height, row_lengths.max(initial=0))

    def fill(self, features: Features, order: str) -> float:
        return features.ell_padding

    def __str__(self) -> str:
        return f"ELL, {self.slice_height} rows at a time"
