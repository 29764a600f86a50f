"""The triangular solve, by substitution.

A row's level is one more than the highest among the rows that it reads, so the rows of one level are
independent. Taken level by level, they overlap in the processor, and threads can share them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from autosparse.backends.cpu.routines.base import CpuRoutine
from autosparse.concurrency.lazy import cached_property
from autosparse.errors import InputError
from autosparse.knobs import Config, Value
from autosparse.matrix.integers import ceil_div
from autosparse.matrix.pattern import Pattern
from autosparse.ops.counting_sort import counting_sort
from autosparse.runtime.arrays import CACHE_LINE
from autosparse.runtime.launch import Launch, Program
from autosparse.schedule.workload import Workload

COUNTERS = 32  # integers that a call's threads share: the chunks drawn and, two cache lines on, those done

_WORK_PER_CHUNK = 1500  # vector operations: several times what it costs to hand a chunk to another thread
_WORK_PER_THREAD = 20_000
_LONG_ROW = 18  # entries, which keep the processor busy by themselves
_WINDOW = 4096  # rows, whose part of the vectors stays in a cache while they are taken by levels


class Schedule(NamedTuple):
    """The order in which rows are solved."""

    rows: np.ndarray | None  # None if they keep their own, forwards or backwards
    pointers: np.ndarray  # to each one's entries beside the diagonal
    levels: np.ndarray | None  # where each starts among the rows


class Solver(CpuRoutine):
    """Solves with one triangle of one pattern. What it finds out about the pattern serves any values."""

    def __init__(self, workload: Workload, config: Config) -> None:
        super().__init__(workload, config)
        self._pattern, params = workload.pattern, workload.op.params
        self._is_lower, self._has_unit_diagonal = bool(params["lower"]), bool(params["unit_diagonal"])
        self._lanes = 1 if self.dtype.kind == "c" else workload.cpu.vector_bits // 8 // self.dtype.itemsize

    @staticmethod
    def usual_schedule(workload: Workload) -> dict[str, Value]:
        pattern, row_bytes = workload.pattern, (workload.signature.width or 1) * workload.dtype.itemsize
        if row_bytes >= 4 * CACHE_LINE:
            work = (pattern.nnz + pattern.shape[0]) * row_bytes // CACHE_LINE
            return {"schedule": "serial", "threads": min(workload.threads, max(1, work // _WORK_PER_THREAD))}
        if pattern.row_mean >= _LONG_ROW:
            return {"schedule": "serial", "unroll": 8, "threads": 1}
        return {
            "schedule": "levels",
            "level_rows": _WINDOW if pattern.shape[0] > _WINDOW else 0,
            "threads": 1,
        }

    @staticmethod
    def variations(config: Config) -> list[dict[str, Value]]:
        changes: list[dict[str, Value]] = [{"schedule": "serial", "unroll": unroll} for unroll in (1, 8)]
        for level_rows, threads in ((_WINDOW, 1), (0, 1), (0, 256)):
            changes.append({"schedule": "levels", "level_rows": level_rows, "threads": threads})
        return changes

    def pack(self, values: np.ndarray) -> dict[str, Any]:
        """Return the triangle in the schedule's order, with the reciprocals of its diagonal."""
        pattern, (rows, pointers, _) = self._pattern, self._schedule
        packed = {"rows": rows, "pointers": pointers, "columns": np.empty(pointers[-1], np.int32)}
        packed["factors"] = np.empty(pointers[-1], self.dtype)
        diagonal = None if self._has_unit_diagonal else np.empty(pattern.shape[0], self.dtype)
        given = _arrays(pattern) | {"values": values, "diagonal": diagonal}
        self.launch("triangular.pack", 1, given | packed, False, lower=self._is_lower)
        if diagonal is None:
            return packed | {"reciprocals": None}
        if not diagonal.all():
            self._refuse(np.flatnonzero(diagonal == 0))
        try:
            with np.errstate(all="ignore", over="raise"):
                return packed | {"reciprocals": np.reciprocal(diagonal, out=diagonal)}
        except FloatingPointError:
            raise InputError(f"A's diagonal has a value too small to invert in {self.dtype}") from None

    def program(self, packed: dict[str, Any], shape: tuple[int, ...]) -> Program:
        """Return the program for a right-hand side of this shape."""
        size, width = shape[0], math.prod(shape[1:])
        chunks = self._chunks(width)
        tasks, band = self.threads if chunks else min(width, 1), width
        if self._schedule.levels is None:  # each thread solves for its own band of the vectors
            line = CACHE_LINE // self.dtype.itemsize
            band = ceil_div(max(width, 1), self.threads * line) * line
            tasks = ceil_div(width, band)
        fixed = {"sizes": np.array([size, width, band]), **packed, **(chunks or {})}
        vectors = np.empty(1, self.dtype)
        per_call = ({"counters": np.zeros(COUNTERS, np.int64)} if chunks else {}) | {
            "b": vectors,
            "x": vectors,
        }
        options: dict[str, Value] = {"lower": self._is_lower, "lanes": self._lanes if width > 1 else 0}
        options["unroll"] = self.config.get("unroll", 1) if width == 1 else 1
        code = self.load("triangular.solve", fixed | per_call, **options)
        arguments = [argument for argument in fixed.values() if argument is not None]
        run = Launch(code, tasks, self.threads, arguments, follows_limits=self.passes.follows_limits).run
        if not chunks:
            return run

        def run_with_counters(operands: Sequence[Any], out: Any, beside_torch: bool = False) -> object:
            return run([np.zeros(COUNTERS, np.int64), *operands], out, beside_torch)

        return run_with_counters

    @cached_property
    def _schedule(self) -> Schedule:
        size, by_levels = self._pattern.shape[0], self.config["schedule"] == "levels"
        lengths, levels = np.empty(size, np.int32), np.empty(size, np.int32) if by_levels else None
        found = {"window": self.config.get("level_rows") or size, "lengths": lengths, "levels": levels}
        self.launch("triangular.inspect", 1, _arrays(self._pattern) | found, False, lower=self._is_lower)
        if levels is None:
            return Schedule(None, _pointers(lengths if self._is_lower else lengths[::-1]), None)
        # Rows of equal length follow each other, so that the ends of their loops are predicted.
        sides = levels.max(initial=0) + 1, lengths.max(initial=0) + 1
        starts, lengths, rows = counting_sort(self.passes, sides, levels, lengths)
        return Schedule(np.arange(size, dtype=np.int32) if rows is None else rows, _pointers(lengths), starts)

    def _chunks(self, width: int) -> dict[str, np.ndarray] | None:
        """Cut each wide level into chunks, and join the narrow levels between. Return None if none is wide.

        A chunk `needs` so many chunks to be done before it starts.
        """
        _, pointers, levels = self._schedule
        if levels is None or self.threads == 1:
            return None
        work = pointers + 2 * np.arange(len(pointers))
        level_work = np.diff(work[levels])
        pieces = np.clip(level_work * ceil_div(width, self._lanes) // _WORK_PER_CHUNK, 1, self.threads)
        if not (is_wide := pieces > 1).any():
            return None
        pieces[1:][~is_wide[1:] & ~is_wide[:-1]] = 0
        level = np.repeat(np.arange(len(pieces)), pieces)
        needs = (np.cumsum(pieces) - pieces)[level]
        shares = level_work[level] * (np.arange(len(level)) - needs) // pieces[level]
        bounds = np.append(work.searchsorted(work[levels[level]] + shares), levels[-1])
        return {"bounds": bounds, "needs": needs}

    def _refuse(self, places: np.ndarray) -> None:
        """Name the first row whose diagonal is zero, given their places in the schedule."""
        pattern, rows = self._pattern, self._schedule.rows
        if rows is None:
            row = places[0] if self._is_lower else pattern.shape[0] - 1 - places[-1]
        else:
            row = rows[places].min()
        is_stored = row in pattern.indices[pattern.indptr[row] : pattern.indptr[row + 1]]
        others = f", and zero or missing in {len(places) - 1:,} more" if len(places) > 1 else ""
        raise InputError(
            f"A is singular: its diagonal is {'zero' if is_stored else 'missing'} in row {row}{others}. "
            "If the diagonal stands for ones, pass unit_diagonal=True"
        )


def _arrays(pattern: Pattern) -> dict[str, Any]:
    return {"size": pattern.shape[0], "indptr": pattern.indptr, "indices": pattern.indices}


def _pointers(lengths: np.ndarray) -> np.ndarray:
    pointers = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=pointers[1:])
    return pointers
