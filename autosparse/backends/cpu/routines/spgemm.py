"""The sparse times sparse product, row by row, as Gustavson's algorithm has it.

A first product counts each row's entries, and then finds their columns while it sums their values. With the
result's pattern known, only the sums are left.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from autosparse.backends.cpu.routines.base import CpuRoutine
from autosparse.errors import InputError
from autosparse.hardware.cgroups import available_memory
from autosparse.knobs import Config, Value
from autosparse.matrix.integers import ceil_div
from autosparse.matrix.pattern import MAX_SIZE, Pattern
from autosparse.runtime.arrays import aligned_empty, allocator
from autosparse.schedule.workload import Workload

WORD = 64  # the columns in one word of a bitmap
SCAN = 64 * WORD  # the columns whose words are tested together

_PRODUCTS_PER_THREAD = 8000  # about what it costs to bring in another thread
_SAMPLES = 512
_REUSE_TO_COMPRESS, _REUSE_TO_BLOCK = 8, 16  # the reads of each of B's entries that repay another form of it
_FREE_SCRATCH_BYTES, _MOST_BLOCK_BYTES = 256 << 20, 1 << 30
_SURELY_FITS = 64 << 20  # bytes, for which the system is not asked
_LONGEST_MERGE = 256  # rows of B. Merging them one by one takes time quadratic in their number


class Multiplier(CpuRoutine):
    """Multiplies any two matrices. Values come and go in each pattern's sorted order."""

    @staticmethod
    def usual_schedule(workload: Workload) -> dict[str, Value]:
        a, b = workload.pattern, workload.second_pattern
        products = int(_sampled_work(a, b)[1][-1]) if a.nnz else 0
        threads = min(max(1, products // _PRODUCTS_PER_THREAD), workload.threads)
        is_mostly_unused = b.shape[1] > 16 * products + SCAN
        width = _usual_block_width(workload) if products > _REUSE_TO_BLOCK * b.nnz else 1
        return {
            "accumulator": fit_accumulator("hash" if is_mostly_unused else "dense", workload),
            "compress": products > _REUSE_TO_COMPRESS * b.nnz,
            "block_width": fit_block_width(width, workload),
            "threads": threads,
            "chunks": 1 if threads == 1 else 8,
            "split": "work",
        }

    @staticmethod
    def variations(config: Config) -> list[dict[str, Value]]:
        widths: list[dict[str, Value]] = [{"block_width": width, "compress": True} for width in (1, 4, 8, 16)]
        return [{"compress": not config.get("compress")}, *widths, {"accumulator": "hash"}]

    @staticmethod
    def is_worth_timing(config: Config, workload: Workload) -> bool:
        return config["accumulator"] != "merge" or workload.pattern.longest_row <= _LONGEST_MERGE

    def multiply(
        self, a: Pattern, a_values: np.ndarray, b: Pattern, b_values: np.ndarray, in_torch: bool = False
    ) -> tuple[Pattern, np.ndarray, bool]:
        """Return the product's pattern, its values, and whether any of those is zero."""
        arrays, tasks = self._arguments(a, b), self.passes.tasks
        if self.config.get("compress"):
            arrays |= self._words(b, in_torch)
        arrays["c_indptr"] = indptr = np.empty(a.shape[0] + 1, np.int32)
        arrays["task_starts"] = starts = np.zeros(tasks + 1, np.int64)
        self._run("count", arrays | {"found": np.zeros(self.threads, np.int64), "limit": MAX_SIZE}, in_torch)
        nnz = self._checked_size(int(starts.cumsum(out=starts)[-1]), a, b)
        indptr[0], indices, values = 0, _empty(nnz, np.dtype(np.int32)), _empty(nnz, self.dtype)
        arrays |= self._values(a_values, b, b_values, in_torch) | {"c_indices": indices, "c_values": values}
        has_zero = self._run("fill", arrays, in_torch)
        return Pattern((a.shape[0], b.shape[1]), indptr, indices, None), values, bool(has_zero)

    def multiply_into(
        self, c: Pattern, a: Pattern, a_values: np.ndarray, b: Pattern, b_values: np.ndarray, in_torch: bool
    ) -> np.ndarray:
        """Return the values of a product whose pattern is known."""
        values = _empty(self._checked_size(c.nnz, a, b), self.dtype)
        arrays = self._arguments(a, b) | self._values(a_values, b, b_values, in_torch)
        self._run("refill", arrays | _named("c", c) | {"c_values": values}, in_torch)
        return values

    def left_gradient(
        self, c: Pattern, c_values: np.ndarray, a: Pattern, b: Pattern, b_values: np.ndarray
    ) -> np.ndarray:
        """Return `C @ B.T` at A's entries, where C has the pattern of `A @ B`."""
        values = np.empty(a.nnz, self.dtype)
        given = {"a_values": values, "b_values": b_values, "c_values": c_values}
        self._run("left_gradient", self._arguments(a, b) | _named("c", c) | given, in_torch=True)
        return values

    def _run(self, name: str, arrays: dict[str, Any], in_torch: bool) -> int:
        arrays = arrays | {"is_ready": np.zeros(self.threads, np.int8)}
        options = {
            "accumulator": self.config["accumulator"],
            "block_width": self.config.get("block_width", 1),
        }
        return self.launch(f"spgemm.{name}", self.passes.tasks, arrays, in_torch, **options)

    def _arguments(self, a: Pattern, b: Pattern) -> dict[str, Any]:
        """Return what every pass takes. Each thread has `room` elements of the scratch arrays."""
        room = self._room(a, b)
        size, integers = room * self.threads, np.dtype(np.int32)
        scratch = {"sums": aligned_empty((size,), self.dtype), "listed": np.empty(size, integers)}
        scratch["keys"] = np.empty(size, integers)
        if self.config["accumulator"] == "dense":
            scratch |= {
                "bits": np.empty(size // WORD, np.uint64),
                "touched": np.empty(size // WORD, np.uint8),
            }
        return {"bounds": self._bounds(a, b), "room": room, **_named("a", a), **_named("b", b), **scratch}

    def _room(self, a: Pattern, b: Pattern) -> int:
        if self.config["accumulator"] == "dense":
            return (ceil_div(b.shape[1], SCAN) + 1) * SCAN
        longest_row = min(b.shape[1], b.nnz, a.longest_row * b.longest_row)
        return max(4 << longest_row.bit_length(), WORD)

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

    def _checked_size(self, nnz: int, a: Pattern, b: Pattern) -> int:
        needed = nnz * (4 + self.dtype.itemsize)
        if nnz > MAX_SIZE:
            problem = f"over the limit of {MAX_SIZE:,} entries"
        elif needed > _SURELY_FITS and needed > (free := available_memory()):
            problem = (
                f"{nnz:,} entries, which take {needed / 2**30:,.1f} GiB; {free / 2**30:,.1f} GiB are free"
            )
        else:
            return nnz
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


def _usual_block_width(workload: Workload) -> int:
    """Return the lanes of a vector, if a sample of B has enough entries in such blocks."""
    indices, lanes = workload.second_pattern.indices, workload.cpu.vector_bits // 8 // workload.dtype.itemsize
    step = ceil_div(len(indices), _SAMPLES)
    pairs = indices[:-1:step] ^ indices[1::step]  # below a power of two if both are in one block of that size
    return lanes if 2 * np.count_nonzero(pairs < lanes) > len(pairs) else 1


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


def _empty(length: int, dtype: np.dtype) -> np.ndarray:
    return allocator((length,), dtype)()
