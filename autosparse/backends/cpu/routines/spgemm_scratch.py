"""The scratch arrays of a sparse times sparse product, by the names that its passes give them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from autosparse.matrix.integers import ceil_div
from autosparse.matrix.pattern import MAX_SIZE, Pattern
from autosparse.runtime.arrays import aligned_empty

WORD = 64  # the columns in one word of a bitmap
BATCH = 32  # the rows whose products are listed together
SORT_LANES = 16

# The arrays of which each thread has a part, and those among them that start as zeros
ZEROED = ("sums", "marks", "touched")
SCRATCH = (*ZEROED, "table", "keys", "products", "staged_columns", "staged_values")

_SLACK = 128  # elements after each part, which vectors may overrun, and which keep threads' cache lines apart


class Scratch(NamedTuple):
    """Makes the scratch arrays of `A @ B`. The passes clear what they need to, each thread its own part."""

    a: Pattern
    b: Pattern
    threads: int
    dtype: np.dtype

    def sums(self, accumulator: str) -> dict[str, Any]:
        """Return the slots in which a row is summed."""
        if accumulator == "dense":
            return {"sums": aligned_empty((self._size(self.b.shape[1]),), self.dtype)}
        table = self.table()
        return table | {"sums": self._new(table["slots"], self.dtype)}

    def table(self) -> dict[str, Any]:
        """Return a hash table with four slots for each entry of the longest row that there could be."""
        slots = min(4 * min(self.b.shape[1], self.b.nnz, self._most_products()), MAX_SIZE)
        return {"slots": slots, "table": self._new(slots, np.int32)}

    def marks(self, compress: bool) -> dict[str, Any]:
        """Return where a dense accumulator notes a row's columns."""
        words = ceil_div(self.b.shape[1], WORD)
        marks = self._new(words, np.uint64) if compress else self._new(words * WORD, np.uint8)
        return {"marks": marks, "touched": self._new(words, np.uint8)}

    def listing(self, most_listed: int | None, share_products: int) -> dict[str, Any]:
        """Return where the products of rows with at most so many are listed. None is all rows."""
        most = most_listed or min(share_products, self._most_products())
        shift = max(most - 1, 0).bit_length()
        room = min(BATCH * most, share_products) + most + BATCH * SORT_LANES  # each row starts on a vector
        keys = self._new(room, np.int32 if self.b.shape[1] << shift <= MAX_SIZE else np.int64)
        return {"most_listed": most, "shift": shift, "keys": keys, "products": self._new(room, self.dtype)}

    def staging(self, share_entries: int) -> dict[str, Any]:
        """Return room for each thread to stage two shares of the result."""
        half = share_entries + _SLACK
        columns, values = self._new(2 * half, np.int32), self._new(2 * half, self.dtype)
        return {"staging_half": half, "staged_columns": columns, "staged_values": values}

    def _most_products(self) -> int:
        return self.a.longest_row * self.b.longest_row

    def _new(self, length: int, dtype: Any) -> np.ndarray:
        return np.empty(self._size(length), dtype)

    def _size(self, length: int) -> int:
        return self.threads * (ceil_div(length, _SLACK) + 1) * _SLACK
