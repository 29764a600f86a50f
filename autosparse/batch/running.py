"""Running tasks, each on a runner that may be local or remote."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from autosparse.api.request import KernelRequest
from autosparse.api.tensor import SparseTensor
from autosparse.api.tuning import load
from autosparse.backends.codegen import GENERATOR_VERSION
from autosparse.batch.task_queue import Assignment, DeviceSlot, Machine, TaskQueue
from autosparse.batch.tasks import Task, is_collection
from autosparse.errors import AutosparseError, InputError, LogError
from autosparse.hardware.threads import thread_limit
from autosparse.matrix import io
from autosparse.measure.limits import Limits
from autosparse.measure.result import ProgressListener
from autosparse.records import queries
from autosparse.records.connection import require_writable, with_retries
from autosparse.records.location import Database
from autosparse.records.record import Record
from autosparse.search.outcome import Outcome
from autosparse.search.runner import Runner

Watch = Callable[[str, Limits], AbstractContextManager[ProgressListener]]  # it takes the matrix's name


@dataclass(frozen=True)
class TaskResult:
    """The outcome of one task, or the error that ended it."""

    task: Task
    name: str = ""
    outcome: Outcome | None = None
    error: AutosparseError | None = None


class TaskExecutor:
    """An executor runs tasks from the queue on one runner, and keeps the latest matrix loaded."""

    def __init__(
        self, task_queue: TaskQueue, runner: Runner, db: Database, watch: Watch | None = None
    ) -> None:
        self._task_queue, self._runner, self._db = task_queue, runner, db
        self._watch: Watch = watch or (lambda name, limits: nullcontext(ProgressListener()))
        self._loaded: tuple[tuple[str, io.Options], SparseTensor] | None = None

    def execute(self, assignment: Assignment, started: float | None = None) -> TaskResult:
        """Run one task. A failure of the log ends the whole job, and any other error ends only this task."""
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
        request = self._request(task, assignment.slot)
        if not self._task_queue.log_has_worked:  # after which an outage is waited out
            require_writable(db)
            self._task_queue.log_has_worked = True
        name = request.tensor.name
        if not task.again and (record := with_retries(lambda: self._finished_record(assignment, request))):
            return TaskResult(task, name, Outcome(record, 0, 0, 0.0))
        if not task.again:
            tried, _ = with_retries(
                lambda: queries.progress(db, request.workload, request.pin, GENERATOR_VERSION)
            )
            limits.trials = max(0, limits.trials - tried)
        from autosparse.search.tuner import Tuner  # after the input is checked: it takes a second

        tuner = with_retries(lambda: Tuner(request.workload, request.pin, name=name, db=db, **task.search))
        with self._watch(name, limits) as listener:
            return TaskResult(task, name, tuner.run(self._runner, limits, listener))

    def _finished_record(self, assignment: Assignment, request: KernelRequest) -> Record | None:
        """Return the logged record if the task is already done.

        It is done once it has had a run-off and, unless a budget may have cut them short, all of its trials.
        """
        wanted = 0 if assignment.task.budget else assignment.task.trials or 0
        for slot in self._task_queue.equivalent_slots(assignment):
            workload = replace(request.workload, device=slot.device, threads=slot.threads or 1)
            tried, judged = queries.progress(self._db, workload, request.pin, GENERATOR_VERSION)
            if judged and tried >= wanted:
                return queries.best_record(self._db, workload, request.pin)
        return None

    def _request(self, task: Task, slot: DeviceSlot) -> KernelRequest:
        if not self._loaded or self._loaded[0] != (task.source, task.reading):
            self._loaded = None  # frees it first
            self._loaded = (task.source, task.reading), matrix_of(task)
        return request_for(task, self._loaded[1], slot)


def matrix_of(task: Task) -> SparseTensor:
    """Load a task's matrix with its values, whose traits belong to the workload."""
    if is_collection(task.source):
        raise InputError(f"{task.source}: no matrix file is there")
    return load(task.source, **vars(task.reading))


def request_for(task: Task, tensor: SparseTensor, slot: DeviceSlot) -> KernelRequest:
    return KernelRequest.of(
        task.op,
        tensor,
        target=slot.device,
        threads=slot.threads,
        width=task.width,
        dtype=task.dtype,
        format=task.format,
        params=task.params,
    )


def run_here(
    tasks: list[Task], runner: Runner, db: Database, watch: Watch, started: float
) -> Iterator[TaskResult]:
    """Run the tasks on this machine, and yield their results. The first budget counts from `started`."""
    task_queue = TaskQueue(tasks)
    machine = Machine.here({task.target for task in tasks}, thread_limit(None))
    executor = TaskExecutor(task_queue, runner, db, watch)
    for task in tasks:
        if not machine.for_task(task):
            yield TaskResult(task, error=machine.errors[task.target])
    start: float | None = started
    while assignment := task_queue.take(machine):
        yield executor.execute(assignment, start)
        start = None
