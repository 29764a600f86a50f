"""The features of a pattern: statistics for the cost model, computed in time linear in its size."""

from __future__ import annotations

import bisect
import math
import weakref
from dataclasses import dataclass, field, replace

import numpy as np

from autosparse.matrix.blocks import MAX_SIDE, column_runs, fill_by_side, row_groups
from autosparse.matrix.integers import ceil_div
from autosparse.matrix.neighbourhoods import neighbourhood_misses
from autosparse.matrix.pattern import Pattern, concatenated_ranges

SIDES = (1, 2, 3, 4, 6, 8, 16)  # the block sides and slice heights that ratios are listed for
_STRIPE = 48  # rows that are sampled together: a multiple of every side
_SAMPLED_ENTRIES = 32_768
_SCRAMBLE = 2654435761  # 2**32 over the golden ratio, a multiplicative hash that spreads columns evenly
_LINE = 16  # float32 elements in a cache line
_BATCH = 1 << 20
_CAPACITIES = [4**n for n in range(1, 11)]  # the caches that misses are listed for, in rows of an operand

_known: weakref.WeakKeyDictionary[Pattern, Features] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Features:
    """A pattern's statistics. Fill and padding ratios count stored values per entry: 1 wastes nothing.

    `locality`, `row_overlap`, `block_fill`, `column_run_fill` and `diagonal_share` are estimated from a fixed
    sample of rows when the matrix is large, `misses` from a sample of columns, and `neighbourhood_misses`
    from a few neighbourhoods. The others are exact.
    """

    rows: int
    cols: int
    nnz: int
    density: float
    row_mean: float
    row_variance: float
    row_max: int
    row_skew: float
    empty_rows: int
    bandwidth: int  # the greatest distance of an entry from the diagonal
    locality: float  # share of entries whose cache line of a dense vector their row has already read
    row_overlap: float  # share of entries whose column a row nearby (of 48) has already read
    diagonal_share: float  # share of entries on a diagonal that is at least half full over 8 rows
    ell_padding: float
    slice_padding: dict[str, float]  # by slice height, with the rows as they come
    sorted_padding: dict[str, float]  # by slice height, with the rows sorted by length
    block_fill: dict[str, float]  # by block shape, such as "4x2"
    # A matrix that an earlier release logged may lack these.
    misses: dict[str, float] = field(default_factory=dict)  # by capacity
    row_group_fill: list[float] = field(
        default_factory=list
    )  # of blocks 1, 2, ... high, in groups of like rows
    column_run_fill: list[float] = field(default_factory=list)  # of blocks 1, 2, ... wide, in runs of columns
    neighbourhood_misses: float | None = None  # the share that `misses` might fall to after reordering

    @classmethod
    def of(cls, pattern: Pattern) -> Features:
        """Return a pattern's features, which are computed once."""
        if pattern not in _known:
            _known[pattern] = cls._measure(pattern)
        return _known[pattern]

    @classmethod
    def _measure(cls, pattern: Pattern) -> Features:
        (rows, cols), nnz = pattern.shape, pattern.nnz
        lengths = pattern.row_lengths if rows else np.zeros(1, np.int32)
        mean, variance = float(lengths.mean()), float(lengths.var())
        counts = np.bincount(lengths)
        each_length = np.flatnonzero(counts)[::-1]
        descending = np.repeat(each_length, counts[each_length])
        third_moment = float((each_length - mean) ** 3 @ counts[each_length]) / len(lengths)
        sample, groups = Sample(pattern), row_groups(pattern)
        features = cls(
            rows=rows,
            cols=cols,
            nnz=nnz,
            density=nnz / max(rows * cols, 1),
            row_mean=mean,
            row_variance=variance,
            row_max=int(descending[0]),
            row_skew=third_moment / variance**1.5 if variance else 0.0,
            empty_rows=int(counts[0]) if rows else 0,
            bandwidth=_bandwidth(pattern),
            locality=1 - sample.blocks_per_entry(1, _LINE),
            row_overlap=1 - sample.blocks_per_entry(_STRIPE, 1),
            diagonal_share=sample.diagonal_share(8),
            ell_padding=_padding(lengths, len(lengths)),
            slice_padding={str(h): _padding(lengths, h) for h in SIDES},
            sorted_padding={str(h): _padding(descending, h) for h in SIDES},
            block_fill={f"{r}x{c}": r * c * sample.blocks_per_entry(r, c) for r in SIDES for c in SIDES},
            misses=_misses(pattern),
            row_group_fill=fill_by_side(groups, groups * lengths[np.cumsum(groups) - 1]),
            column_run_fill=sample.column_run_fill(),
            neighbourhood_misses=neighbourhood_misses(pattern),
        )
        return features.with_block(pattern, *features.own_block)

    def with_block(self, pattern: Pattern, block_rows: int, block_cols: int) -> Features:
        """Return these features with the fill of one more block shape, sampled from their pattern."""
        if (shape := f"{block_rows}x{block_cols}") in self.block_fill:
            return self
        sample = Sample(pattern, stripe=ceil_div(_STRIPE, block_rows) * block_rows)
        fill = block_rows * block_cols * sample.blocks_per_entry(block_rows, block_cols)
        return replace(self, block_fill={**self.block_fill, shape: fill})

    @property
    def own_block(self) -> tuple[int, int]:
        """The shape of the dense blocks that the matrix is made of, aligned or not: (1, 1) if it has none."""
        rows, cols = _best_side(self.row_group_fill), _best_side(self.column_run_fill)
        is_square = (
            cols > rows > 1 and self.column_run_fill[rows - 1] <= self.column_run_fill[cols - 1] + 0.05
        )
        return rows, rows if is_square else cols

    @property
    def is_plausible(self) -> bool:
        """Whether every number is in a possible range. Features that are read from a log may not be."""
        ratios = [self.fill(r, c) for r in SIDES for c in SIDES]
        ratios += [self.unaligned_fill(side, side) for side in range(1, MAX_SIDE + 1)]
        ratios += [*self.block_fill.values(), *self.row_group_fill, *self.column_run_fill]
        ratios += [self.padding(height, sorted_rows=flag) for height in SIDES for flag in (False, True)]
        sizes = self.rows, self.cols, self.nnz, self.row_mean, self.row_variance, self.row_max, self.bandwidth
        shares = (
            self.density,
            self.locality + 0.5,
            self.row_overlap + 0.5,
            self.diagonal_share,
            self.empty_rows,
            self.neighbourhood_misses or 0,
            *(self.miss_share(capacity) for capacity in _CAPACITIES),
        )
        return all(0 < ratio < 2**32 for ratio in ratios) and all(0 <= n < 2**64 for n in (*sizes, *shares))

    def fill(self, block_rows: int, block_cols: int) -> float:
        """Return the fill of this block shape, or of the next larger one that is listed."""
        larger = self.block_fill[f"{_listed(block_rows)}x{_listed(block_cols)}"]
        return self.block_fill.get(f"{block_rows}x{block_cols}", larger)

    def unaligned_fill(self, block_rows: int, block_cols: int) -> float:
        """Return the fill of blocks that start anew at each group of like rows and each run of columns."""
        if len(self.row_group_fill) < MAX_SIDE or len(self.column_run_fill) < MAX_SIDE:
            return float(block_rows * block_cols)
        return self.row_group_fill[block_rows - 1] * self.column_run_fill[block_cols - 1]

    def padding(self, height: int, *, sorted_rows: bool) -> float:
        """Return the padding of slices of this height, or of the next taller ones that are listed."""
        return (self.sorted_padding if sorted_rows else self.slice_padding)[str(_listed(height))]

    def miss_share(self, capacity: float) -> float:
        """Return the share of entries whose column is not among the last `capacity` that were read."""
        if not self.misses:  # assume random reads, except for what nearby rows have left in the cache
            new = 1 - self.row_overlap
            at_random = max(0.0, 1 - capacity / max(self.cols, 1))
            return min(at_random, new) if capacity >= _STRIPE * self.row_mean * new else at_random
        shares = [self.misses[str(listed)] for listed in _CAPACITIES]
        return float(np.interp(math.log(max(capacity, 1), 4), range(1, len(shares) + 1), shares))


def thumbnail(pattern: Pattern, height: int = 32, width: int = 32) -> list[list[int]]:
    """Return entry counts on a grid of at most `height` by `width` cells."""
    rows, cols = pattern.shape
    cells = np.zeros((min(height, rows), min(width, cols)), np.int64)
    bounds = pattern.indptr[ceil_div(np.arange(len(cells) + 1) * rows, max(len(cells), 1))]
    for line, start, stop in zip(cells, bounds, bounds[1:], strict=False):
        for at in range(start, stop, _BATCH):
            columns = pattern.indices[at : min(at + _BATCH, stop)].astype(np.int64)
            line += np.bincount(columns * len(line) // cols, minlength=len(line))
    return cells.tolist()


def row_histogram(pattern: Pattern) -> list[int]:
    """Return how many rows have 0, 1, 2 to 3, 4 to 7, ... entries."""
    return np.bincount(np.frexp(pattern.row_lengths)[1]).tolist()


class Sample:
    """A sample of stripes of rows, drawn at evenly spaced entries and weighted to stand for all entries."""

    def __init__(self, pattern: Pattern, stripe: int = _STRIPE) -> None:
        rows, nnz = pattern.shape[0], pattern.nnz
        bounds = pattern.indptr[np.append(np.arange(0, rows, stripe), rows)]
        sizes = np.diff(bounds)
        if nnz <= _SAMPLED_ENTRIES:
            stripes = np.flatnonzero(sizes)
            weights = sizes[stripes]
        else:
            typical_size = float(np.square(sizes, dtype=np.float64).sum()) / nnz
            draws = int(np.clip(_SAMPLED_ENTRIES / typical_size, 2, 1024))
            drawn = np.searchsorted(bounds, (np.arange(draws) + 0.5) * nnz / draws, side="right") - 1
            stripes, weights = np.unique(drawn, return_counts=True)
        self._entry_weight = weights / max(weights.sum(), 1) / sizes[stripes]
        places = concatenated_ranges(bounds[stripes], sizes[stripes])
        self._stripe = np.repeat(np.arange(len(stripes)), sizes[stripes])
        self._row = (np.searchsorted(pattern.indptr, places.astype(np.int32), side="right") - 1) % stripe
        self._col = pattern.indices[places].astype(np.int64)

    def blocks_per_entry(self, height: int, width: int) -> float:
        """Estimate the number of nonempty blocks of this shape, divided by the number of entries."""
        if not len(self._col):
            return 1.0
        stripe, _ = self._groups(self._row // height, self._col // width)
        return float(self._entry_weight[stripe].sum())

    def column_run_fill(self) -> list[float]:
        runs = column_runs(self._stripe << 8 | self._row, self._col)
        return fill_by_side(runs, runs * self._entry_weight[self._stripe[np.cumsum(runs) - 1]])

    def diagonal_share(self, height: int) -> float:
        stripe, size = self._groups(self._row // height, self._col - self._row % height + height)
        return float((self._entry_weight[stripe] * size)[2 * size >= height].sum())

    def _groups(self, row: np.ndarray, col: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the stripe and the entry count of each distinct (stripe, row, col)."""
        keys, sizes = np.unique(self._stripe << 40 | row << 32 | col, return_counts=True)
        return keys >> 40, sizes


def _misses(pattern: Pattern) -> dict[str, float]:
    """Estimate the miss rate at each cache capacity, from the reuse gaps of columns over repeated calls.

    A stretch of t entries reads, on average, the sum of min(gap, t) / nnz columns. A read misses if a
    stretch as long as its gap reads more columns than the cache holds.
    """
    nnz, one_in = pattern.nnz, pattern.nnz // _SAMPLED_ENTRIES // 4 + 1
    reads = [np.empty(0, np.int64)]
    for at in range(0, nnz, _BATCH):
        columns = pattern.indices[at : at + _BATCH]
        chosen = np.flatnonzero((columns.astype(np.uint32) + 1) * _SCRAMBLE <= (2**32 - 1) // one_in)
        reads.append(columns[chosen].astype(np.int64) << 32 | at + chosen)
    column, place = np.divmod(np.sort(np.concatenate(reads)), 1 << 32)
    first = np.flatnonzero(np.diff(column, prepend=-1))
    gaps = np.diff(place, prepend=0)
    gaps[first] = nnz + place[first] - place[np.roll(first, -1) - 1]
    gaps.sort()
    columns_read = (np.cumsum(gaps) + gaps * np.arange(len(gaps))[::-1]) * one_in / max(nnz, 1)
    missed = len(gaps) - np.searchsorted(columns_read, _CAPACITIES, side="right")
    shares = np.minimum(missed * one_in / max(nnz, 1), 1).round(3)
    return dict(zip(map(str, _CAPACITIES), shares.tolist(), strict=True))


def _best_side(fills: list[float]) -> int:
    """Return the side that stores least, if a block's index counts as half of one of its values."""
    costs = [fill * (1 + 0.5 / side) for side, fill in enumerate(fills, start=1)]
    return 1 + costs.index(min(costs)) if costs else 1


def _listed(side: int) -> int:
    return SIDES[bisect.bisect_left(SIDES, side)]


def _padding(lengths: np.ndarray, height: int) -> float:
    longest = np.maximum.reduceat(lengths, np.arange(0, len(lengths), height))
    return max(1.0, height * int(longest.sum()) / max(int(lengths.sum()), 1))


def _bandwidth(pattern: Pattern) -> int:
    rows = np.flatnonzero(pattern.row_lengths)
    first, last = pattern.indices[pattern.indptr[rows]], pattern.indices[pattern.indptr[rows + 1] - 1]
    return int(np.maximum(rows - first, last - rows).max(initial=0))
