"""How rows are shared out: cut into chunks for the threads, and into column panels."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from autosparse.matrix.integers import ceil_div
from autosparse.matrix.pattern import Pattern, concatenated_ranges

_ROW_COST = 2  # the work of starting and storing a row, in entries


@dataclass(frozen=True)
class Segments:
    """Runs of a pattern's sorted entries, each of which adds to one `row` of the result."""

    row: np.ndarray
    start: np.ndarray
    length: np.ndarray

    @classmethod
    def whole_rows(cls, pattern: Pattern) -> Segments:
        return cls(np.arange(pattern.shape[0], dtype=np.int32), pattern.indptr[:-1], pattern.row_lengths)

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, chosen: np.ndarray | slice) -> Segments:
        return Segments(self.row[chosen], self.start[chosen], self.length[chosen])

    @classmethod
    def joined(cls, parts: Sequence[Segments]) -> Segments:
        """Concatenate segments, as 32-bit numbers."""
        fields = zip(*((part.row, part.start, part.length) for part in parts), strict=True)
        return cls(*(np.concatenate(field, dtype=np.int32) for field in fields))

    def take(self, per_place: np.ndarray) -> np.ndarray:
        """Return `per_place[self.places()]`, without a copy if the segments adjoin."""
        if len(self) and np.array_equal(self.start[1:], (ends := self.start + self.length)[:-1]):
            return per_place[self.start[0] : ends[-1]]
        return per_place[self.places()]

    def places(self) -> np.ndarray:
        """Return the position of each of the segments' entries among the pattern's sorted ones."""
        return concatenated_ranges(self.start, self.length)


def in_whole_row_blocks(segments: Segments, counts: np.ndarray, height: int) -> Segments:
    """Add empty segments, so that each run (of `counts` segments) ends with a full row block."""
    ends, missing = np.cumsum(counts), -counts % height
    if not missing.any():
        return segments
    at = np.repeat(ends, missing)
    block_start = np.repeat(ends + missing - height, missing)
    row = np.insert(segments.row, at, segments.row[block_start])
    return Segments(row, np.insert(segments.start, at, 0), np.insert(segments.length, at, 0))


def chunk_bounds(starts: np.ndarray, chunks: int, *, balanced: bool, multiple: int) -> list[int]:
    """Return the rows at which chunks start and end, which are multiples of `multiple`.

    The chunks have equal work if `balanced`, and otherwise equal row counts. `starts` has the number of
    entries before each row, and ends with their total.
    """
    rows, cuts = len(starts) - 1, range(1, chunks)

    def work_before(row: int) -> int:
        return starts.item(row) + _ROW_COST * row

    if balanced:
        inner = [bisect_left(range(rows), work_before(rows) * n // chunks, key=work_before) for n in cuts]
    else:
        inner = [rows * n // chunks for n in cuts]
    return [0, *(min(ceil_div(row, multiple) * multiple, rows) for row in inner), rows]


def cut_long_rows(segments: Segments, longest: int) -> tuple[Segments, np.ndarray]:
    """Cut rows into pieces of at most `longest` entries, so that threads can share them.

    Pieces after a row's first add to spare rows, numbered on from the last real one. Also returns
    the real row of each spare one.
    """
    counts = np.maximum(ceil_div(segments.length, longest), 1)
    pieces = segments[np.repeat(np.arange(len(segments)), counts)]
    skipped = concatenated_ranges(np.zeros_like(counts), counts) * longest
    spare = skipped > 0
    row = np.where(spare, len(segments) + np.cumsum(spare) - 1, pieces.row)
    cut = Segments(row, pieces.start + skipped, np.minimum(pieces.length - skipped, longest))
    return cut, pieces.row[spare]


def cut_at_panels(segments: Segments, indices: np.ndarray, width: int) -> tuple[Segments, np.ndarray]:
    """Cut rows where they pass from one panel of `width` columns to the next.

    Also returns each piece's panel, by which the pieces are grouped. The fullest panel comes first, and
    every row has a piece in it, if only an empty one, since that is where its result starts.
    """
    panel, filled = segments.take(indices) // width, np.flatnonzero(segments.length)
    before = np.cumsum(segments.length) - segments.length
    opens_row, opens_panel = np.zeros((2, len(panel)), bool)
    opens_row[before[filled]], opens_panel[1:] = True, panel[1:] != panel[:-1]
    opens = np.flatnonzero(opens_row | opens_panel)
    owner = filled[np.cumsum(opens_row[opens]) - 1]
    panel, length = panel[opens], np.diff(opens, append=len(panel))
    first = panel == (np.bincount(panel, length).argmax() if len(panel) else 0)
    start = (segments.start - before)[owner] + opens
    first_start, first_length = segments.start.copy(), np.zeros(len(segments), np.int64)
    first_start[owner[first]], first_length[owner[first]] = start[first], length[first]
    later = np.flatnonzero(~first)
    narrowest = np.min_scalar_type(panel.max(initial=0))  # NumPy sorts up to 16 bits by radix
    later = later[np.argsort(panel[later].astype(narrowest), kind="stable")]
    pieces = Segments(
        np.concatenate([segments.row, segments.row[owner[later]]]),
        np.concatenate([first_start, start[later]]),
        np.concatenate([first_length, length[later]]),
    )
    return pieces, np.concatenate([np.full(len(segments), panel[first].max(initial=0)), panel[later]])


def split(segments: Segments, bounds: list[int]) -> list[Segments]:
    return [segments[start:stop] for start, stop in pairwise(bounds)]
