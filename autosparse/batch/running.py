"""Carrying out tasks, each on a station that may be here or far away."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from autosparse import io
from autosparse.api import load
from autosparse.batch.board import Assignment, Board, Kind, Offer
from autosparse.batch.tasks import Task, is_collection
from autosparse.codegen import GENERATOR_VERSION
from autosparse.errors import AutosparseError, InputError, LogError
from autosparse.job import Job
from autosparse.records import queries
from autosparse.records.connection import patiently, require_writable
from autosparse.records.location import Database
from autosparse.records.record import Record
from autosparse.search.limits import Limits
from autosparse.search.outcome import Outcome, Watcher
from autosparse.search.station import Measurer
from autosparse.tensor import SparseTensor

Watch = Callable[[str, Limits], AbstractContextManager[Watcher]]  # from the matrix's name


@dataclass(frozen=True)
class Report:
    task: Task
    name: str = ""
    outcome: Outcome | None = None
    error: AutosparseError | None = None


class Runner:
    """One station's way through the board."""

    def __init__(self, board: Board, station: Measurer, db: Database, watch: Watch | None = None) -> None:
        self._board, self._station, self._db = board, station, db
        self._watch: Watch = watch or (lambda name, limits: nullcontext(Watcher()))
        self._loaded: tuple[tuple[str, io.Options], SparseTensor] | None = None

    def carry_out(self, assignment: Assignment, started: float | None = None) -> Report:
        """A log that fails ends the whole job. Any other error ends only this task."""
        try:
            return self._tune(
                assignment,
                Limits(started or time.monotonic(), assignment.task.budget, assignment.task.trials),
            )
        except LogError:
            raise
        except AutosparseError as error:
            return Report(assignment.task, error=error)

    def _tune(self, assignment: Assignment, limits: Limits) -> Report:
        task, db = assignment.task, self._db
        job = self._job(task, assignment.kind)
        if not self._board.log_has_worked:  # after which an outage is waited out
            require_writable(db)
            self._board.log_has_worked = True
        name = job.tensor.name
        if not task.again and (record := patiently(lambda: self._finished(assignment, job))):
            return Report(task, name, Outcome(record, 0, 0, 0.0))
        if not task.again:
            tried, _ = patiently(lambda: queries.progress(db, job.workload, job.pin, GENERATOR_VERSION))
            limits.trials = max(0, limits.trials - tried)
        from autosparse.search.tuner import Tuner  # after the input is checked: it takes a second

        tuner = patiently(lambda: Tuner(job.workload, job.pin, name=name, db=db, **task.search))
        with self._watch(name, limits) as watcher:
            return Report(task, name, tuner.run(self._station, limits, watcher))

    def _finished(self, assignment: Assignment, job: Job) -> Record | None:
        """If a run-off has judged it and, unless a budget may have cut them short, it has had its trials."""
        wanted = 0 if assignment.task.budget else assignment.task.trials or 0
        for kind in self._board.stand_ins(assignment):
            workload = replace(job.workload, device=kind.device, threads=kind.threads or 1)
            tried, judged = queries.progress(self._db, workload, job.pin, GENERATOR_VERSION)
            if judged and tried >= wanted:
                return queries.best_record(self._db, workload, job.pin)
        return None

    def _job(self, task: Task, kind: Kind) -> Job:
        if not self._loaded or self._loaded[0] != (task.source, task.reading):
            self._loaded = None  # frees it first
            self._loaded = (task.source, task.reading), pattern_of(task)
        return job_of(task, self._loaded[1], kind)


def pattern_of(task: Task) -> SparseTensor:
    """Tuning needs only the values' dtype, so they are let go."""
    if is_collection(task.source):
        raise InputError(f"{task.source}: no matrix file is there")
    tensor = load(task.source, **vars(task.reading))
    return (
        tensor
        if tensor.stored is None
        else tensor.holding(np.broadcast_to(np.ones(1, tensor.dtype), tensor.nnz))
    )


def job_of(task: Task, tensor: SparseTensor, kind: Kind) -> Job:
    call: dict[str, Any] = {
        "width": task.width,
        "dtype": task.dtype,
        "format": task.format,
        "params": task.params,
    }
    return Job.of(task.op, tensor, target=kind.device, threads=kind.threads, **call)


def run_here(
    tasks: list[Task], station: Measurer, db: Database, watch: Watch, started: float
) -> Iterator[Report]:
    """The first task's budget counts from `started`."""
    board, offer = Board(tasks), Offer.here({task.target for task in tasks})
    runner, start = Runner(board, station, db, watch), [started]
    yield from (Report(task, error=offer.lacks[task.target]) for task in tasks if not offer.for_task(task))
    while assignment := board.take(offer):
        yield runner.carry_out(assignment, start.pop() if start else None)
