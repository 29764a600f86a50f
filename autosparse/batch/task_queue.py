"""Which machine takes which task."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from autosparse.backends.codegen.cache import source_digest
from autosparse.batch.tasks import EVERY_KIND, Task
from autosparse.errors import AutosparseError
from autosparse.hardware.devices import Cpu, Gpu, device_for, thread_limit


@dataclass(frozen=True)
class Kind:
    """Kinds whose devices have one name share their records, if they allow as many threads."""

    device: Cpu | Gpu
    threads: int | None  # None on a GPU

    def for_task(self, task: Task) -> Kind:
        return Kind(self.device, self.threads and (task.threads or self.threads))

    @property
    def key(self) -> Hashable:
        return self.device.name, self.threads


@dataclass(frozen=True)
class Offer:
    """What a machine has for each target, or why it has nothing."""

    kinds: dict[str, list[Kind]]
    lacks: dict[str, AutosparseError]
    code: str

    @classmethod
    def here(cls, targets: Iterable[str]) -> Offer:
        offer = cls({}, {}, source_digest())
        for target in targets:
            gpus = (f"cuda:{n}" for n in itertools.count())
            for name in itertools.chain(["cpu"], gpus) if target == EVERY_KIND else [target]:
                try:
                    device = device_for(name)
                except AutosparseError as error:
                    offer.lacks[target] = error
                    break
                offer.kinds.setdefault(target, []).append(
                    Kind(device, thread_limit(None) if isinstance(device, Cpu) else None)
                )
        return offer

    def for_task(self, task: Task) -> list[Kind]:
        return [kind.for_task(task) for kind in self.kinds.get(task.target, [])]


@dataclass(frozen=True)
class Assignment:
    number: int
    task: Task
    kind: Kind

    @property
    def key(self) -> tuple[int, Hashable]:
        """A task is done once, or once on every kind of device."""
        return self.number, self.task.target == EVERY_KIND and self.kind.key


class TaskQueue:
    def __init__(self, tasks: Sequence[Task]) -> None:
        self.tasks, self.offers = tasks, list[Offer]()  # of every machine that has been seen
        self._taken, self._lock = set[tuple[int, Hashable]](), threading.Lock()
        self.log_has_worked = False

    def take(self, offer: Offer) -> Assignment | None:
        with self._lock:
            if assignment := next(self._open(offer), None):
                self._taken.add(assignment.key)
            return assignment

    def give_back(self, assignment: Assignment) -> None:
        with self._lock:
            self._taken.remove(assignment.key)

    def has_work(self, offer: Offer) -> bool:
        return any(self._open(offer))

    def stand_ins(self, assignment: Assignment) -> list[Kind]:
        """The kinds whose record would do for this assignment, its own first."""
        others = [] if assignment.task.target == EVERY_KIND else self.offers
        kinds = [assignment.kind, *(kind for offer in others for kind in offer.for_task(assignment.task))]
        return list({kind.key: kind for kind in kinds}.values())

    def undone(self) -> list[Task]:
        """Those that no machine has taken, or that a kind of machine left before it had done."""
        waiting = {assignment.number for offer in self.offers for assignment in self._open(offer)}
        started = {number for number, _ in self._taken}
        return [task for n, task in enumerate(self.tasks) if n in waiting or n not in started]

    def _open(self, offer: Offer) -> Iterator[Assignment]:
        every = (
            Assignment(n, task, kind) for n, task in enumerate(self.tasks) for kind in offer.for_task(task)
        )
        return (assignment for assignment in every if assignment.key not in self._taken)
