"""Arrays on the GPU, which a kernel gets as bare addresses, and reads up to 128 bits at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from autosparse.backends.codegen.compiler import T
from autosparse.backends.codegen.ir import (
    HELD_AS,
    Array,
    Expr,
    Register,
    i64,
    joined,
    let,
    pick,
    rounded,
    widened,
)
from autosparse.dtypes import HALVES

_ANY_LENGTH = 1 << 62


@dataclass(frozen=True)
class Pointer:
    address: Any
    dtype: str

    @classmethod
    def argument(cls, name: str, dtype: str) -> Pointer:
        return cls(T.arg(name, T.handle(HELD_AS.get(dtype, dtype), "global")), dtype)

    def array(self) -> Array:
        """Return a view of single elements, which is valid inside the current launch."""
        return Array(self._buffer(HELD_AS.get(self.dtype, self.dtype)), self.dtype, ())

    def load(self, number: Expr, width: int = 1) -> list[Expr]:
        """Load vector `number` of those that have this width, and return its elements."""
        if width == 1:
            return [let(self.array().load(number))]
        dtype, lanes = self._words(width)
        vector = Register(dtype, lanes, self._buffer(dtype)[_index(number, lanes)]).value
        words = [pick(vector, lanes, [n]) for n in range(lanes)]
        if self.dtype not in HALVES:
            return words
        halves = (T.cast(word >> T.uint32(shift), "uint16") for word in words for shift in (0, 16))
        return [let(widened(bits, self.dtype, 1)) for bits in halves]

    def store(self, values: Sequence[Expr], number: Expr) -> None:
        if len(values) == 1:
            self.array().store(values[0], number)
            return
        (dtype, lanes), words = self._words(len(values)), list(map(let, values))
        if self.dtype in HALVES:
            bits = [let(T.cast(rounded(word, self.dtype, 1), "uint32")) for word in words]
            words = [low | high << T.uint32(16) for low, high in zip(bits[::2], bits[1::2], strict=True)]
        T.buffer_store(self._buffer(dtype), joined(words, 1), [_index(number, lanes)])

    def _words(self, width: int) -> tuple[str, int]:
        """Return a vector's dtype and lanes. Halves go in pairs, since TVM writes eight of them wrongly."""
        return ("uint32", width // 2) if self.dtype in HALVES else (self.dtype, width)

    def _buffer(self, dtype: str) -> Any:
        return T.decl_buffer((i64(_ANY_LENGTH),), dtype, data=self.address)


def _index(number: Expr, lanes: int) -> Expr:
    return i64(number) if lanes == 1 else T.Ramp(i64(number) * lanes, i64(1), lanes)


def shared_array(size: int, dtype: str) -> Array:
    return Array(T.alloc_buffer((size,), dtype, scope="shared"), dtype, ())
