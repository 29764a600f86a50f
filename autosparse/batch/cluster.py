"""A job on a Dask cluster, with a thread here for each worker that has something to do."""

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
from autosparse.batch.task_queue import Assignment, Offer, TaskQueue
from autosparse.batch.tasks import Task
from autosparse.errors import AutosparseError, TuningError
from autosparse.records.location import Database

_CONNECT, _POLL = 10, 0.25  # seconds
_MOST_LOSSES = 3  # of a worker under one task, which may be what kills them


def run_on_cluster(
    tasks: list[Task], address: str, db: Database, wait: float, say: Callable[[str], None]
) -> Iterator[TaskResult]:
    """It ends when all is done, or when for `wait` seconds no worker has come for what is left."""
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
    def __init__(
        self, client: Client, task_queue: TaskQueue, db: Database, say: Callable[[str], None]
    ) -> None:
        self._client, self._task_queue, self._db, self._say = client, task_queue, db, say
        self._offers: dict[str, Offer | None] = {}  # None for a worker that cannot take part
        self._threads: dict[str, threading.Thread] = {}
        self._reports: queue.Queue[TaskResult | Exception] = queue.Queue()
        self._losses = Counter[Hashable]()

    def run(self, wait: float) -> Iterator[TaskResult]:
        give_up = time.monotonic() + wait
        while True:
            self._put_to_work()
            if self._threads:
                give_up = time.monotonic() + wait
            elif self._reports.empty() and (not self._task_queue.undone() or time.monotonic() > give_up):
                break
            try:
                report = self._reports.get(timeout=_POLL)
            except queue.Empty:
                continue
            if isinstance(report, Exception):
                raise report
            yield report
        for task in self._task_queue.undone():
            yield TaskResult(
                task, error=TuningError(f"no worker came for target {task.target} in {wait:g} s")
            )

    def _put_to_work(self) -> None:
        self._threads = {address: thread for address, thread in self._threads.items() if thread.is_alive()}
        present = list(self._client.nthreads())
        self._offers = {address: offer for address, offer in self._offers.items() if address in present}
        self._meet([address for address in present if address not in self._offers])
        for address, offer in self._offers.items():
            if offer and address not in self._threads and self._task_queue.has_work(offer):
                self._threads[address] = threading.Thread(
                    target=self._work, args=(address, offer), daemon=True
                )
                self._threads[address].start()

    def _meet(self, addresses: list[str]) -> None:
        targets = {task.target for task in self._task_queue.tasks}
        answers = (
            self._client.run(Offer.here, targets, workers=addresses, on_error="return") if addresses else {}
        )
        for address, answer in answers.items():
            self._offers[address] = None
            if not isinstance(answer, Offer) or answer.code != source_digest():
                cause = "it has another version of autosparse" if isinstance(answer, Offer) else repr(answer)
                self._say(f"the worker {address} is left out: {cause}")
            else:
                self._offers[address] = answer
                self._task_queue.offers.append(answer)

    def _work(self, address: str, offer: Offer) -> None:
        runner = None
        while assignment := self._task_queue.take(offer):
            try:
                runner = runner or TaskExecutor(
                    self._task_queue, RemoteRunner(self._client, address), self._db
                )
                if self._losses[assignment.key]:  # it has begun, so only the rest is missing
                    assignment = replace(assignment, task=replace(assignment.task, again=False))
                self._reports.put(runner.carry_out(assignment))
            except WorkerLost:
                self._lose(address, assignment)
                return
            except Exception as error:
                known = isinstance(error, AutosparseError | OSError)
                self._reports.put(error if known else TuningError(f"the job failed on {address}: {error!r}"))
                return

    def _lose(self, address: str, assignment: Assignment) -> None:
        self._losses[assignment.key] += 1
        if self._losses[assignment.key] < _MOST_LOSSES:
            self._say(f"the worker {address} was lost, and another will go on with {assignment.task}")
            self._task_queue.give_back(assignment)
        else:
            self._reports.put(
                TaskResult(assignment.task, error=TuningError(f"{_MOST_LOSSES} workers were lost on it"))
            )
