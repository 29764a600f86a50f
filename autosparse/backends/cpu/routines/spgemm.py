"""The sparse times sparse product, row by row, as Gustavson's algorithm has it.

A first product finds each row's columns while it sums their values, in one pass. It is given room for the
most entries that its products could make, of which only the part that is used takes memory. Entries are
counted first only where that is more room than there is. With the result's pattern known, only sums are left.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from autosparse.backends.cpu.routines.base import CpuRoutine
from autosparse.errors import InputError
from autosparse.hardware.cgroups import available_memory
from autosparse.hardware.devices import Cpu
from autosparse.knobs import Config, Value
from autosparse.matrix.integers import ceil_div
from autosparse.matrix.pattern import MAX_SIZE, Pattern
from autosparse.runtime.arrays import aligned_empty, allocator
from autosparse.schedule.workload import Workload

BATCH = 32  # the rows whose products are listed together
WORD = 64  # the columns in one word of a bitmap

# The arrays of which each thread has a part, and those among them that start as zeros
ZEROED = ("sums", "marks", "touched")
SCRATCH = (*ZEROED, "table", "keys", "products", "staged_columns", "staged_values")

_SLACK = (
    128  # elements after a thread's part, for whole vectors and to keep threads off each other's cache lines
)
_PRODUCTS_PER_THREAD = 8000  # about what it costs to bring in another thread
_PRODUCTS_PER_SHARE, _FINEST_SHARES = 1 << 14, 2048
_SAMPLES = 512
_SHORT_ROW, _FEW_COLUMNS = 128, 1 << 15  # merging pays for so few products, unless the sums stay in a cache
_CLUSTERED = 0.7  # the share of B's entries in the word or block of the entry before, from which those pay
_REUSE_TO_COMPRESS = 32  # the reads of each of B's entries that repay another form of it
_FREE_SCRATCH_BYTES, _MOST_BLOCK_BYTES = 256 << 20, 1 << 30
_SURELY_FITS = 64 << 20  # bytes, for which the system is not asked
_LONGEST_MERGE = 256  # rows of B. With a kept pattern, each of them is walked along the result's row


class Multiplier(CpuRoutine):
    """Multiplies any two matrices. Values come and go in each pattern's sorted order."""

    @staticmethod
    def usual_schedule(workload: Workload) -> dict[str, Value]:
        a, b = workload.pattern, workload.second_pattern
        products = int(_sampled_work(a, b)[1][-1]) if a.nnz else 0
        threads = min(max(1, products // _PRODUCTS_PER_THREAD), workload.threads)
        is_mostly_unused = b.shape[1] > 16 * products + WORD**2
        schedule: dict[str, Value] = {
            "accumulator": fit_accumulator("hash" if is_mostly_unused else "dense", workload),
            "merge_up_to": 256 if products < _SHORT_ROW * a.shape[0] else 32,
            "compress": False,
            "block_width": 1,
            "threads": threads,
            "chunks": 1 if threads == 1 else 8,
            "split": "work",
        }
        if b.shape[1] < _FEW_COLUMNS:
            schedule["merge_up_to"] = 0
        if products > _REUSE_TO_COMPRESS * b.nnz:
            lanes, neighbours = (
                workload.cpu.vector_bits // 8 // workload.dtype.itemsize,
                _sampled_neighbours(b),
            )
            in_word, in_block = (
                np.count_nonzero(neighbours < n) > _CLUSTERED * len(neighbours) for n in (WORD, lanes)
            )
            schedule |= {
                "compress": bool(in_word),
                "block_width": fit_block_width(lanes, workload) if in_block else 1,
            }
        return schedule

    @staticmethod
    def variations(config: Config) -> list[dict[str, Value]]:
        changes: list[dict[str, Value]] = [{"merge_up_to": most, "compress": False} for most in (0, 16, 256)]
        changes += [{"compress": True, "block_width": width, "merge_up_to": 0} for width in (1, 8)]
        return changes

    @staticmethod
    def is_worth_timing(config: Config, workload: Workload) -> bool:
        return config["accumulator"] != "merge" or workload.pattern.longest_row <= _LONGEST_MERGE

    def multiply(
        self, a: Pattern, a_values: np.ndarray, b: Pattern, b_values: np.ndarray, in_torch: bool = False
    ) -> tuple[Pattern, np.ndarray, bool]:
        """Return the product's pattern, its values, and whether any of those is zero."""
        arrays = _named("a", a) | _named("b", b)
        if self.config.get("compress"):
            arrays |= self._words(b, in_torch)
        bounds, products = self._shares(a, b, in_torch)
        most = np.minimum(products, np.diff(bounds) * b.shape[1])  # entries in each share
        if self._lack_of_room(room := int(most.sum())):
            self._require_room(room := self._count_entries(a, b, arrays, in_torch), a, b)
        indptr, indices = np.empty(a.shape[0] + 1, np.int32), np.empty(room, np.int32)
        indptr[0], values = 0, np.empty(room, self.dtype)
        arrays |= {"c_indptr": indptr, "c_indices": indices, "c_values": values, "bounds": bounds}
        arrays |= self._values(a_values, b, b_values, in_torch) | self._staging(
            min(int(most.max()), room), len(most)
        )
        arrays |= self._slots(a, b) | self._marks(b) | self._listing(a, b, int(products.max()))
        has_zero = self._run("fill", self.threads, arrays, in_torch)
        indices, values = (_shortened(array, int(indptr[-1])) for array in (indices, values))
        return Pattern((a.shape[0], b.shape[1]), indptr, indices, None), values, bool(has_zero)

    def multiply_into(
        self, c: Pattern, a: Pattern, a_values: np.ndarray, b: Pattern, b_values: np.ndarray, in_torch: bool
    ) -> np.ndarray:
        """Return the values of a product whose pattern is known."""
        self._require_room(c.nnz, a, b)
        values = allocator((c.nnz,), self.dtype)()
        arrays = self._on_known_rows(a, b, c) | self._values(a_values, b, b_values, in_torch)
        self._run("refill", self.passes.tasks, arrays | {"c_values": values}, in_torch)
        return values

    def left_gradient(
        self, c: Pattern, c_values: np.ndarray, a: Pattern, b: Pattern, b_values: np.ndarray
    ) -> np.ndarray:
        """Return `C @ B.T` at A's entries, where C has the pattern of `A @ B`."""
        values = np.empty(a.nnz, self.dtype)
        given = {"a_values": values, "b_values": b_values, "c_values": c_values}
        self._run("left_gradient", self.passes.tasks, self._on_known_rows(a, b, c) | given, in_torch=True)
        return values

    def _run(
        self, name: str, tasks: int, arrays: dict[str, Any], in_torch: bool, accumulator: str = ""
    ) -> int:
        arrays = arrays | {"is_ready": np.zeros(self.threads, np.int8)}
        accumulator, width = accumulator or self.config["accumulator"], self.config.get("block_width", 1)
        return self.launch(
            f"spgemm.{name}",
            tasks,
            arrays,
            in_torch,
            accumulator=accumulator,
            block_width=width,
            compresses_bytes=_compresses_bytes(self.device),
        )

    def _shares(self, a: Pattern, b: Pattern, in_torch: bool) -> tuple[np.ndarray, np.ndarray]:
        """Cut A's rows into shares whose results fit a cache. Return their bounds and their products."""
        bounds = _even_bounds(a.shape[0], max(1, min(a.shape[0], _FINEST_SHARES)))
        counts, tasks = (
            np.zeros(len(bounds), np.int64),
            1 + min(self.threads - 1, a.nnz // _PRODUCTS_PER_SHARE),
        )
        arrays = {"bounds": bounds, "tasks": tasks, "counts": counts, **_named("a", a), "b_indptr": b.indptr}
        self.launch("spgemm.count_products", tasks, arrays, in_torch)
        total = int(counts.cumsum(out=counts)[-1])
        shares = max(self.passes.tasks, min(total // _PRODUCTS_PER_SHARE, len(bounds)))
        if self.config.get("split") == "rows":
            chosen = _even_bounds(len(bounds) - 1, shares)
        else:
            chosen = counts.searchsorted(np.arange(shares + 1) * (total / shares))
            chosen[-1] = len(bounds) - 1
        return bounds[chosen], np.diff(counts[chosen])

    def _count_entries(self, a: Pattern, b: Pattern, arrays: dict[str, Any], in_torch: bool) -> int:
        """Return the product's number of entries, or some number over the limit."""
        found, is_dense = np.zeros(self.threads, np.int64), self.config["accumulator"] == "dense"
        arrays = arrays | (self._marks(b) if is_dense else self._table(a, b))
        arrays |= {"bounds": self._bounds(a, b), "found": found, "limit": MAX_SIZE}
        self._run("count_entries", self.passes.tasks, arrays, in_torch, "dense" if is_dense else "hash")
        return int(found.sum())

    def _on_known_rows(self, a: Pattern, b: Pattern, c: Pattern) -> dict[str, Any]:
        patterns = _named("a", a) | _named("b", b) | _named("c", c)
        return {"bounds": self._bounds(a, b), **patterns, **self._slots(a, b)}

    def _slots(self, a: Pattern, b: Pattern) -> dict[str, Any]:
        """Return the scratch arrays in which a row is summed."""
        if self.config["accumulator"] == "dense":
            return {"sums": self._scratch(b.shape[1])}
        table = self._table(a, b)
        return table | {"sums": self._scratch(table["slots"])}

    def _table(self, a: Pattern, b: Pattern) -> dict[str, Any]:
        slots = min(4 * min(b.shape[1], b.nnz, a.longest_row * b.longest_row), MAX_SIZE)
        return {"slots": slots, "table": self._scratch(slots, np.int32)}

    def _marks(self, b: Pattern) -> dict[str, Any]:
        """Return the scratch arrays in which a dense accumulator notes a row's columns."""
        if self.config["accumulator"] != "dense":
            return {}
        words = ceil_div(b.shape[1], WORD)
        marks = (
            self._scratch(words, np.uint64)
            if self.config["compress"]
            else self._scratch(words * WORD, np.uint8)
        )
        return {"marks": marks, "touched": self._scratch(words, np.uint8)}

    def _listing(self, a: Pattern, b: Pattern, most_products: int) -> dict[str, Any]:
        """Return the arguments with which a row's products are listed and merged, if any row's are."""
        most = self.config.get("merge_up_to")
        if most == 0:
            return {}
        most = most or min(most_products, a.longest_row * b.longest_row)
        shift = max(most - 1, 0).bit_length()
        room = min(BATCH * most, most_products) + most + BATCH * 16  # each row starts on a vector
        keys = self._scratch(room, np.int32 if b.shape[1] << shift <= MAX_SIZE else np.int64)
        return {"most_listed": most, "shift": shift, "keys": keys, "products": self._scratch(room)}

    def _staging(self, most: int, shares: int) -> dict[str, Any]:
        """Return room for each thread to stage two shares of so many entries, and what hands shares out."""
        half = most + _SLACK
        scratch = {
            "staged_columns": self._scratch(2 * half, np.int32),
            "staged_values": self._scratch(2 * half),
        }
        return scratch | {
            "staged": half,
            "counters": np.zeros(1, np.int64),
            "lengths": np.zeros(shares, np.int64),
        }

    def _scratch(self, length: int, dtype: Any = None) -> np.ndarray:
        each = (ceil_div(length, _SLACK) + 1) * _SLACK
        return aligned_empty((self.threads * each,), np.dtype(dtype or self.dtype))

    def _bounds(self, a: Pattern, b: Pattern) -> np.ndarray:
        """Split A's rows among the tasks: evenly, or by a sample of their products."""
        tasks, rows = self.passes.tasks, a.shape[0]
        if self.config.get("split", "rows") == "rows" or not a.nnz:
            return _even_bounds(rows, tasks)
        step, work = _sampled_work(a, b)
        places = work.searchsorted(_even_bounds(int(work[-1]), tasks)) * step
        bounds = a.indptr.searchsorted(places.astype(np.int32))
        bounds[-1] = rows
        return bounds

    def _words(self, b: Pattern, in_torch: bool) -> dict[str, np.ndarray]:
        """Return B's rows as the nonzero words of bitmaps."""
        arrays = _groups("word", b) | {"word_bits": np.empty(b.nnz, np.uint64)}
        self._run_on_rows("compress", b, arrays, in_torch)
        return arrays

    def _values(
        self, a_values: np.ndarray, b: Pattern, b_values: np.ndarray, in_torch: bool
    ) -> dict[str, Any]:
        """Return the arguments that hold values, with B's rows in blocks if the config says so."""
        arrays = {"b_values": b_values}
        if (width := self.config.get("block_width", 1)) > 1:
            arrays |= _groups("block", b) | {"block_values": aligned_empty((b.nnz * width,), self.dtype)}
            self._run_on_rows("pack_blocks", b, arrays, in_torch, block_width=width)
        return arrays | {"a_values": a_values}

    def _run_on_rows(
        self, name: str, b: Pattern, arrays: dict[str, Any], in_torch: bool, **options: int
    ) -> None:
        arrays = {"bounds": _even_bounds(b.shape[0], self.threads), **_named("b", b), **arrays}
        self.launch(f"spgemm.{name}", self.threads, arrays, in_torch, **options)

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
            raise InputError(
                f"the product of shapes {a.shape} and {b.shape} would have {problem}: "
                "multiply a few of the rows at a time"
            )


def fit_accumulator(accumulator: str, workload: Workload) -> str:
    """Replace a dense accumulator that would take far more memory than the matrices do."""
    b = workload.second_pattern
    scratch = workload.threads * b.shape[1] * (8 + workload.dtype.itemsize)
    allowed = max(_FREE_SCRATCH_BYTES, 4 * (workload.pattern.nnz + b.nnz) * (4 + workload.dtype.itemsize))
    return "hash" if accumulator == "dense" and scratch > allowed else accumulator


def fit_block_width(width: int, workload: Workload) -> int:
    """B's blocks are given room for the worst case, of which only the part that is used takes memory."""
    return width if workload.second_pattern.nnz * width * workload.dtype.itemsize <= _MOST_BLOCK_BYTES else 1


@functools.cache
def _compresses_bytes(device: Cpu) -> bool:
    """Return whether one instruction lists the set bits of a word."""
    return device.widest("compress_bytes") >= 8 * WORD


def _sampled_neighbours(b: Pattern) -> np.ndarray:
    """Return a number for some pairs of entries, which is below a power of two if such a block has both."""
    step = ceil_div(b.nnz, _SAMPLES) | 1
    return b.indices[:-1:step] ^ b.indices[1::step]


def _sampled_work(a: Pattern, b: Pattern) -> tuple[int, np.ndarray]:
    """Return a step, and an estimate of the products up to the end of each such step of A's entries."""
    step = ceil_div(a.nnz, _SAMPLES) | 1  # an odd one does not keep time with regular rows
    rows = a.indices[::step]
    return step, (b.indptr[1:].take(rows) - b.indptr.take(rows)).cumsum(dtype=np.int64) * step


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
