"""Running a job on a Dask cluster, with a thread in the client for each busy worker."""

from __future__ import annotations

import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

from distributed import Client

from autosparse.backends.codegen.cache import source_digest
from autosparse.batch.remote import RemoteRunner, WorkerLost
from autosparse.batch.running import TaskExecutor, TaskResult
from autosparse.batch.task_queue import Assignment, Machine, TaskQueue
from autosparse.batch.tasks import Task
from autosparse.errors import AutosparseError, TuningError
from autosparse.records.location import Database

_CONNECT, _POLL = 10, 0.25  # seconds
_MAX_LOSSES = 3  # a task is given up after losing this many workers, since it may be what kills them


def run_on_cluster(
    tasks: list[Task], address: str, db: Database, wait: float, say: Callable[[str], None]
) -> Iterator[TaskResult]:
    """Yield each task's result, until all are done or no worker has come for the rest in `wait` seconds."""
    try:
        client = Client(address, timeout=_CONNECT, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise TuningError(f"cannot reach the scheduler {address}: {error}") from None
    try:
        yield from _Coordinator(client, TaskQueue(tasks), db, say).run(wait)
    except (OSError, RuntimeError) as error:
        raise TuningError(f"the scheduler {address} was lost: {error}") from None
    finally:
        client.close(timeout=_CONNECT)


class _Coordinator:
    """The coordinator finds the cluster's workers, and hands them tasks from the queue."""

    def __init__(
        self, client: Client, task_queue: TaskQueue, db: Database, say: Callable[[str], None]
    ) -> None:
        self._client, self._task_queue, self._db, self._say = client, task_queue, db, say
        self._machines: dict[str, Machine | None] = {}  # None for a worker that cannot take part
        self._threads: dict[str, threading.Thread] = {}
        self._results: queue.Queue[TaskResult | Exception] = queue.Queue()
        self._losses = Counter[Hashable]()

    def run(self, wait: float) -> Iterator[TaskResult]:
        give_up = time.monotonic() + wait
        while True:
            self._start_threads()
            if self._threads:
                give_up = time.monotonic() + wait
            elif self._results.empty() and (not self._task_queue.undone() or time.monotonic() > give_up):
                break
            try:
                result = self._results.get(timeout=_POLL)
            except queue.Empty:
                continue
            if isinstance(result, Exception):
                raise result
            yield result
        for task in self._task_queue.undone():
            yield TaskResult(
                task, error=TuningError(f"no worker came for target {task.target} in {wait:g} s")
            )

    def _start_threads(self) -> None:
        """Start a thread for each idle worker that can take a waiting task."""
        self._threads = {address: thread for address, thread in self._threads.items() if thread.is_alive()}
        present = list(self._client.nthreads())
        self._machines = {
            address: machine for address, machine in self._machines.items() if address in present
        }
        self._register_workers([address for address in present if address not in self._machines])
        for address, machine in self._machines.items():
            if machine and address not in self._threads and self._task_queue.has_work(machine):
                self._threads[address] = threading.Thread(
                    target=self._work, args=(address, machine), daemon=True
                )
                self._threads[address].start()

    def _register_workers(self, addresses: list[str]) -> None:
        """Ask new workers for their devices, and leave out those that fail or run another version."""
        targets = {task.target for task in self._task_queue.tasks}
        answers = (
            self._client.run(Machine.here, targets, workers=addresses, on_error="return") if addresses else {}
        )
        for address, answer in answers.items():
            self._machines[address] = None
            if not isinstance(answer, Machine) or answer.code != source_digest():
                cause = (
                    "it has another version of autosparse" if isinstance(answer, Machine) else repr(answer)
                )
                self._say(f"the worker {address} is left out: {cause}")
            else:
                self._machines[address] = answer
                self._task_queue.machines.append(answer)

    def _work(self, address: str, machine: Machine) -> None:
        """Run tasks on one worker until it has none left, or is lost."""
        executor = None
        while assignment := self._task_queue.take(machine):
            try:
                executor = executor or TaskExecutor(
                    self._task_queue, RemoteRunner(self._client, address), self._db
                )
                if self._losses[assignment.key]:  # it has begun, so only the rest is missing
                    assignment = replace(assignment, task=replace(assignment.task, again=False))
                self._results.put(executor.execute(assignment))
            except WorkerLost:
                self._handle_loss(address, assignment)
                return
            except Exception as error:
                known = isinstance(error, AutosparseError | OSError)
                self._results.put(error if known else TuningError(f"the job failed on {address}: {error!r}"))
                return

    def _handle_loss(self, address: str, assignment: Assignment) -> None:
        """Put a lost worker's task back in the queue, or fail it if that has happened too often."""
        self._losses[assignment.key] += 1
        if self._losses[assignment.key] < _MAX_LOSSES:
            self._say(f"the worker {address} was lost, and another will go on with {assignment.task}")
            self._task_queue.give_back(assignment)
        else:
            self._results.put(
                TaskResult(assignment.task, error=TuningError(f"{_MAX_LOSSES} workers were lost on it"))
            )
