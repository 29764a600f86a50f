"""Schedules for a sparse times sparse product, from a sample of its entries."""

from __future__ import annotations

import numpy as np

from autosparse.knobs import Config, Value
from autosparse.matrix.integers import ceil_div
from autosparse.matrix.pattern import Pattern
from autosparse.schedule.workload import Workload

_SAMPLES = 256
_PRODUCTS_PER_THREAD = 8000  # about what it costs to bring in another thread
_COLUMNS_PER_PRODUCT = 16  # from which clearing a dense accumulator would take longer than hashing
_FEW_COLUMNS = 1 << 15  # whose sums stay in a cache, so that no row gains from merging
_SHORT_ROW = 128  # products
_REUSE_TO_COMPRESS = 32  # the reads of each of B's entries that repay another form of it
_CLUSTERED = 0.7  # the share of B's entries in the word or block of the entry before, from which those pay
_FREE_SCRATCH_BYTES, _MOST_BLOCK_BYTES = 256 << 20, 1 << 30
_LONGEST_MERGE = 256  # rows of B. With a kept pattern, each of them is walked along the result's row


def usual_schedule(workload: Workload) -> dict[str, Value]:
    a, b = workload.pattern, workload.second_pattern
    products = int(sampled_work(a, b)[1][-1]) if a.nnz else 0
    threads = min(max(1, products // _PRODUCTS_PER_THREAD), workload.threads)
    accumulator, merge_up_to = "dense", 0
    if b.shape[1] >= _FEW_COLUMNS:
        accumulator = "hash" if b.shape[1] > _COLUMNS_PER_PRODUCT * products else "dense"
        merge_up_to = 256 if products < _SHORT_ROW * a.shape[0] else 16
    compress, block_width = _form_of_b(workload) if products > _REUSE_TO_COMPRESS * b.nnz else (False, 1)
    return {
        "accumulator": fit_accumulator(accumulator, workload),
        "merge_up_to": merge_up_to,
        "compress": compress,
        "block_width": fit_block_width(block_width, workload),
        "threads": threads,
        "chunks": 1 if threads == 1 else 8,
        "split": "work",
    }


def variations(config: Config) -> list[dict[str, Value]]:
    changes: list[dict[str, Value]] = [{"merge_up_to": most, "compress": False} for most in (0, 16, 256)]
    return changes + [{"merge_up_to": 0, "compress": True, "block_width": width} for width in (1, 8)]


def is_worth_timing(config: Config, workload: Workload) -> bool:
    return config["accumulator"] != "merge" or workload.pattern.longest_row <= _LONGEST_MERGE


def fit_accumulator(accumulator: str, workload: Workload) -> str:
    """Replace a dense accumulator that would take far more memory than the matrices do."""
    b, itemsize = workload.second_pattern, workload.dtype.itemsize
    scratch = workload.threads * b.shape[1] * (1 + itemsize)
    allowed = max(_FREE_SCRATCH_BYTES, 4 * (workload.pattern.nnz + b.nnz) * (4 + itemsize))
    return "hash" if accumulator == "dense" and scratch > allowed else accumulator


def fit_block_width(width: int, workload: Workload) -> int:
    """B's blocks are given room for the worst case, of which only the part that is used takes memory."""
    return width if workload.second_pattern.nnz * width * workload.dtype.itemsize <= _MOST_BLOCK_BYTES else 1


def sampled_work(a: Pattern, b: Pattern) -> tuple[int, np.ndarray]:
    """Return a step, and an estimate of the products up to the end of each such step of A's entries."""
    step = _sampling_step(a)
    rows = a.indices[::step]
    return step, (b.indptr[1:].take(rows) - b.indptr.take(rows)).cumsum(dtype=np.int64) * step


def _form_of_b(workload: Workload) -> tuple[bool, int]:
    """Return whether B's columns are clustered enough for bitmaps, and the width of blocks that they fill."""
    b, lanes = workload.second_pattern, workload.cpu.vector_bits // 8 // workload.dtype.itemsize
    step = _sampling_step(b)
    differing_bits = b.indices[:-1:step] ^ b.indices[1::step]  # of neighbours

    def is_clustered(size: int) -> bool:
        return bool(np.count_nonzero(differing_bits < size) > _CLUSTERED * len(differing_bits))

    return is_clustered(64), lanes if is_clustered(lanes) else 1


def _sampling_step(pattern: Pattern) -> int:
    return ceil_div(pattern.nnz, _SAMPLES) | 1  # an odd one seldom keeps time with regular rows
