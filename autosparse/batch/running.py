"""Carrying out tasks, each on a station that may be here or far away."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from autosparse.api.request import KernelRequest
from autosparse.api.tensor import SparseTensor, tensor_of
from autosparse.api.tuning import load
from autosparse.backends.codegen import GENERATOR_VERSION
from autosparse.batch.task_queue import Assignment, Kind, Offer, TaskQueue
from autosparse.batch.tasks import Task, is_collection
from autosparse.errors import AutosparseError, InputError, LogError
from autosparse.matrix import io
from autosparse.measure.limits import Limits
from autosparse.measure.result import ProgressListener
from autosparse.records import queries
from autosparse.records.connection import require_writable, with_retries
from autosparse.records.location import Database
from autosparse.records.record import Record
from autosparse.runtime.values import Values
from autosparse.search.outcome import Outcome
from autosparse.search.runner import Runner

Watch = Callable[[str, Limits], AbstractContextManager[ProgressListener]]  # from the matrix's name


@dataclass(frozen=True)
class TaskResult:
    task: Task
    name: str = ""
    outcome: Outcome | None = None
    error: AutosparseError | None = None


class TaskExecutor:
    """One station's way through the board."""

    def __init__(
        self, task_queue: TaskQueue, station: Runner, db: Database, watch: Watch | None = None
    ) -> None:
        self._task_queue, self._station, self._db = task_queue, station, db
        self._watch: Watch = watch or (lambda name, limits: nullcontext(ProgressListener()))
        self._loaded: tuple[tuple[str, io.Options], SparseTensor] | None = None

    def carry_out(self, assignment: Assignment, started: float | None = None) -> TaskResult:
        """A log that fails ends the whole job. Any other error ends only this task."""
        try:
            return self._tune(
                assignment,
                Limits(started or time.monotonic(), assignment.task.budget, assignment.task.trials),
            )
        except LogError:
            raise
        except AutosparseError as error:
            return TaskResult(assignment.task, error=error)

    def _tune(self, assignment: Assignment, limits: Limits) -> TaskResult:
        task, db = assignment.task, self._db
        job = self._job(task, assignment.kind)
        if not self._task_queue.log_has_worked:  # after which an outage is waited out
            require_writable(db)
            self._task_queue.log_has_worked = True
        name = job.tensor.name
        if not task.again and (record := with_retries(lambda: self._finished(assignment, job))):
            return TaskResult(task, name, Outcome(record, 0, 0, 0.0))
        if not task.again:
            tried, _ = with_retries(lambda: queries.progress(db, job.workload, job.pin, GENERATOR_VERSION))
            limits.trials = max(0, limits.trials - tried)
        from autosparse.search.tuner import Tuner  # after the input is checked: it takes a second

        tuner = with_retries(lambda: Tuner(job.workload, job.pin, name=name, db=db, **task.search))
        with self._watch(name, limits) as listener:
            return TaskResult(task, name, tuner.run(self._station, limits, listener))

    def _finished(self, assignment: Assignment, job: KernelRequest) -> Record | None:
        """If a run-off has judged it and, unless a budget may have cut them short, it has had its trials."""
        wanted = 0 if assignment.task.budget else assignment.task.trials or 0
        for kind in self._task_queue.stand_ins(assignment):
            workload = replace(job.workload, device=kind.device, threads=kind.threads or 1)
            tried, judged = queries.progress(self._db, workload, job.pin, GENERATOR_VERSION)
            if judged and tried >= wanted:
                return queries.best_record(self._db, workload, job.pin)
        return None

    def _job(self, task: Task, kind: Kind) -> KernelRequest:
        if not self._loaded or self._loaded[0] != (task.source, task.reading):
            self._loaded = None  # frees it first
            self._loaded = (task.source, task.reading), pattern_of(task)
        return job_of(task, self._loaded[1], kind)


def pattern_of(task: Task) -> SparseTensor:
    """Tuning needs only the values' dtype, so they are let go."""
    if is_collection(task.source):
        raise InputError(f"{task.source}: no matrix file is there")
    tensor = load(task.source, **vars(task.reading))
    if tensor.stored.is_absent:
        return tensor
    return tensor_of(tensor.structure, Values(np.broadcast_to(np.ones(1, tensor.dtype), tensor.nnz)))


def job_of(task: Task, tensor: SparseTensor, kind: Kind) -> KernelRequest:
    call: dict[str, Any] = {
        "width": task.width,
        "dtype": task.dtype,
        "format": task.format,
        "params": task.params,
    }
    return KernelRequest.of(task.op, tensor, target=kind.device, threads=kind.threads, **call)


def run_here(
    tasks: list[Task], station: Runner, db: Database, watch: Watch, started: float
) -> Iterator[TaskResult]:
    """The first task's budget counts from `started`."""
    task_queue, offer = TaskQueue(tasks), Offer.here({task.target for task in tasks})
    runner, start = TaskExecutor(task_queue, station, db, watch), [started]
    yield from (
        TaskResult(task, error=offer.lacks[task.target]) for task in tasks if not offer.for_task(task)
    )
    while assignment := task_queue.take(offer):
        yield runner.carry_out(assignment, start.pop() if start else None)
