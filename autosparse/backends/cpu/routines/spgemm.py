"""The sparse times sparse product, row by row, as Gustavson's algorithm has it.

A first product finds each row's columns while it sums their values, in one pass. It is given room for the
most entries that its products could make, of which only the part that is used takes memory. Entries are
counted first only where that is more room than there is. With the result's pattern known, only sums are left.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from autosparse.backends.cpu.routines import spgemm_schedules
from autosparse.backends.cpu.routines.base import CpuRoutine
from autosparse.backends.cpu.routines.spgemm_scratch import WORD, Scratch
from autosparse.errors import InputError, ResultTooLargeError
from autosparse.hardware.cgroups import available_memory
from autosparse.hardware.devices import Cpu
from autosparse.matrix.pattern import MAX_SIZE, Pattern
from autosparse.runtime.arrays import aligned_empty, allocator

Arguments = dict[str, Any]  # of a pass, by name

_PRODUCTS_PER_SHARE, _MOST_SHARES = 1 << 14, 2048
_ENTRIES_PER_THREAD = 1 << 14  # in a pass that only reads each once
_SURELY_FITS = 64 << 20  # bytes, for which the system is not asked


class Multiplier(CpuRoutine):
    """Multiplies any two matrices. Values come and go in each pattern's sorted order."""

    usual_schedule = staticmethod(spgemm_schedules.usual_schedule)
    variations = staticmethod(spgemm_schedules.variations)
    is_worth_timing = staticmethod(spgemm_schedules.is_worth_timing)

    def multiply(
        self, a: Pattern, a_values: np.ndarray, b: Pattern, b_values: np.ndarray, in_torch: bool = False
    ) -> tuple[Pattern, np.ndarray, bool]:
        """Return the product's pattern, its values, and whether any of those is zero."""
        config, scratch = self.config, Scratch(a, b, self.threads, self.dtype)
        arguments = _named("a", a) | _named("b", b)
        if config.get("compress"):
            arguments |= self._words(b, in_torch)
        if config["accumulator"] == "dense":
            arguments |= scratch.marks(config["compress"])

        bounds, products = self._shares(a, b, in_torch)
        most_entries = np.minimum(products, (bounds[1:] - bounds[:-1]) * b.shape[1])
        if self._lack_of_room(room := int(most_entries.sum())):
            self._require_room(room := self._count_entries(scratch, arguments, in_torch), a, b)
        indptr, indices = np.empty(a.shape[0] + 1, np.int32), np.empty(room, np.int32)
        indptr[0], values = 0, np.empty(room, self.dtype)

        arguments |= {"c_indptr": indptr, "c_indices": indices, "c_values": values, "a_values": a_values}
        arguments |= {"bounds": bounds, "turns": np.zeros(1, np.int64), "lengths": np.zeros_like(products)}
        arguments |= self._b_values(b, b_values, in_torch) | scratch.sums(config["accumulator"])
        arguments |= scratch.staging(min(int(most_entries.max()), room))
        if config.get("merge_up_to") != 0:
            arguments |= scratch.listing(config.get("merge_up_to"), int(products.max()))
        has_zero = self._accumulate("fill", self.threads, arguments, in_torch)
        indices, values = (_shortened(array, int(indptr[-1])) for array in (indices, values))
        return Pattern((a.shape[0], b.shape[1]), indptr, indices, None), values, bool(has_zero)

    def multiply_into(
        self, c: Pattern, a: Pattern, a_values: np.ndarray, b: Pattern, b_values: np.ndarray, in_torch: bool
    ) -> np.ndarray:
        """Return the values of a product whose pattern is known."""
        self._require_room(c.nnz, a, b)
        values = allocator((c.nnz,), self.dtype)()
        given = {"a_values": a_values, "c_values": values, **self._b_values(b, b_values, in_torch)}
        self._on_known_rows("refill", a, b, c, given, in_torch)
        return values

    def left_gradient(
        self, c: Pattern, c_values: np.ndarray, a: Pattern, b: Pattern, b_values: np.ndarray
    ) -> np.ndarray:
        """Return `C @ B.T` at A's entries, where C has the pattern of `A @ B`."""
        values = np.empty(a.nnz, self.dtype)
        given = {"a_values": values, "b_values": b_values, "c_values": c_values}
        self._on_known_rows("left_gradient", a, b, c, given, in_torch=True)
        return values

    def _on_known_rows(
        self, name: str, a: Pattern, b: Pattern, c: Pattern, values: Arguments, in_torch: bool
    ) -> None:
        arguments = {"bounds": self._bounds(a, b), **_named("a", a), **_named("b", b), **_named("c", c)}
        sums = Scratch(a, b, self.threads, self.dtype).sums(self.config["accumulator"])
        self._accumulate(name, self.passes.tasks, arguments | sums | values, in_torch)

    def _accumulate(self, name: str, tasks: int, arguments: Arguments, in_torch: bool) -> int:
        """Run a pass that gathers rows in the config's accumulator."""
        return self.launch(
            f"spgemm.{name}",
            tasks,
            arguments | {"is_ready": np.zeros(self.threads, np.int8)},
            in_torch,
            accumulator=self.config["accumulator"],
            block_width=self.config.get("block_width", 1),
            compresses_bytes=_compresses_bytes(self.device),
        )

    def _shares(self, a: Pattern, b: Pattern, in_torch: bool) -> tuple[np.ndarray, np.ndarray]:
        """Cut A's rows into shares whose results fit a cache. Return their bounds, and their products."""
        finest = max(1, min(a.shape[0], a.nnz // 16, _MOST_SHARES))
        bounds, counts, tasks = (
            _even_bounds(a.shape[0], finest),
            np.zeros(finest + 1, np.int64),
            self._readers(a),
        )
        arguments = {"bounds": bounds, "tasks": tasks, "counts": counts, "b_indptr": b.indptr}
        self.launch("spgemm.count_products", tasks, arguments | _named("a", a), in_torch)
        total = int(counts.cumsum(out=counts)[-1])
        shares = max(self.passes.tasks, min(total // _PRODUCTS_PER_SHARE, finest))
        if self.config.get("split") == "rows":
            chosen = _even_bounds(finest, shares)
        else:
            chosen = counts.searchsorted(np.arange(shares + 1) * (total / shares))
            chosen[-1] = finest
        ends = counts[chosen]
        return bounds[chosen], ends[1:] - ends[:-1]

    def _bounds(self, a: Pattern, b: Pattern) -> np.ndarray:
        """Split A's rows among the tasks: evenly, or by a sample of their products."""
        tasks, rows = self.passes.tasks, a.shape[0]
        if self.config.get("split", "rows") == "rows" or not a.nnz:
            return _even_bounds(rows, tasks)
        step, work = spgemm_schedules.sampled_work(a, b)
        places = work.searchsorted(_even_bounds(int(work[-1]), tasks)) * step
        bounds = a.indptr.searchsorted(places.astype(np.int32))
        bounds[-1] = rows
        return bounds

    def _readers(self, pattern: Pattern) -> int:
        return min(self.threads, 1 + pattern.nnz // _ENTRIES_PER_THREAD)

    def _words(self, b: Pattern, in_torch: bool) -> Arguments:
        """Return B's rows as the nonzero words of bitmaps."""
        words = _groups("word", b) | {"word_bits": np.empty(b.nnz, np.uint64)}
        self._regroup("compress", b, words, in_torch)
        return words

    def _b_values(self, b: Pattern, values: np.ndarray, in_torch: bool) -> Arguments:
        """Return B's values, and its rows in blocks if the config says so."""
        arguments = {"b_values": values}
        if (width := self.config.get("block_width", 1)) > 1:
            arguments |= _groups("block", b) | {"block_values": aligned_empty((b.nnz * width,), self.dtype)}
            self._regroup("pack_blocks", b, arguments, in_torch, block_width=width)
        return arguments

    def _regroup(self, name: str, b: Pattern, groups: Arguments, in_torch: bool, **options: int) -> None:
        tasks = self._readers(b)
        arguments = {"bounds": _even_bounds(b.shape[0], tasks), **_named("b", b), **groups}
        self.launch(f"spgemm.{name}", tasks, arguments, in_torch, **options)

    def _count_entries(self, scratch: Scratch, arguments: Arguments, in_torch: bool) -> int:
        """Return the product's number of entries, or some number over the limit."""
        found = np.zeros(self.threads, np.int64)
        arguments = arguments | {"bounds": self._bounds(scratch.a, scratch.b), "found": found}
        if self.config["accumulator"] != "dense":
            arguments |= scratch.table()
        self._accumulate("count_entries", self.passes.tasks, arguments, in_torch)
        return int(found.sum())

    def _lack_of_room(self, nnz: int) -> str | None:
        """Return why a result of so many entries cannot be made, or None if it can."""
        needed = nnz * (4 + self.dtype.itemsize)
        if nnz > MAX_SIZE:
            return f"over the limit of {MAX_SIZE:,} entries"
        if needed > _SURELY_FITS and needed > (free := available_memory()):
            return f"{nnz:,} entries, which take {needed / 2**30:,.1f} GiB; {free / 2**30:,.1f} GiB are free"
        return None

    def _require_room(self, nnz: int, a: Pattern, b: Pattern) -> None:
        if problem := self._lack_of_room(nnz):
            error = InputError if nnz > MAX_SIZE else ResultTooLargeError
            raise error(
                f"the product of shapes {a.shape} and {b.shape} would have {problem}: "
                "multiply a few of the rows at a time"
            )


@functools.cache
def _compresses_bytes(device: Cpu) -> bool:
    """Return whether one instruction lists the set bits of a word."""
    return device.widest("compress_bytes") >= 8 * WORD


def _even_bounds(count: int, tasks: int) -> np.ndarray:
    return np.arange(tasks + 1) * count // tasks


def _named(name: str, pattern: Pattern) -> dict[str, np.ndarray]:
    return {f"{name}_indptr": pattern.indptr, f"{name}_indices": pattern.indices}


def _groups(name: str, b: Pattern) -> dict[str, np.ndarray]:
    """Return room for B's groups of columns: where each row's start and end, and their numbers."""
    return {f"{name}_spans": np.empty(2 * b.shape[0], np.int32), f"{name}_numbers": np.empty(b.nnz, np.int32)}


def _shortened(array: np.ndarray, length: int) -> np.ndarray:
    """Return the start of an array that nothing else refers to, and give back its end if that is long."""
    if 2 * length < len(array):
        array.resize(length, refcheck=False)
    return array[:length]
