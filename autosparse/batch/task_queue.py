"""Assigning tasks to the machines that can run them."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from autosparse.backends.codegen.cache import source_digest
from autosparse.batch.tasks import EVERY_KIND, Task
from autosparse.errors import AutosparseError
from autosparse.hardware.devices import Cpu, Gpu, device_for
from autosparse.hardware.threads import machine_threads


@dataclass(frozen=True)
class DeviceSlot:
    """A device with the threads allowed on it. Slots with the same `key` share their records."""

    device: Cpu | Gpu
    threads: int | None  # None on a GPU

    def for_task(self, task: Task) -> DeviceSlot:
        """Return this slot with the task's own thread limit, if it has one."""
        return DeviceSlot(self.device, self.threads and (task.threads or self.threads))

    @property
    def key(self) -> Hashable:
        return self.device.name, self.threads


@dataclass(frozen=True)
class Machine:
    """The devices that a machine has for each target, or the error that says why it has none."""

    slots: dict[str, list[DeviceSlot]]
    errors: dict[str, AutosparseError]
    code: str  # the digest of its autosparse sources

    @classmethod
    def here(cls, targets: Iterable[str], threads: int | None = None) -> Machine:
        """Describe this machine. By default all threads count, since Dask sets `OMP_NUM_THREADS=1`."""
        machine = cls({}, {}, source_digest())
        for target in targets:
            gpus = (f"cuda:{n}" for n in itertools.count())
            for name in itertools.chain(["cpu"], gpus) if target == EVERY_KIND else [target]:
                try:
                    device = device_for(name)
                except AutosparseError as error:
                    machine.errors[target] = error
                    break
                machine.slots.setdefault(target, []).append(
                    DeviceSlot(device, (threads or machine_threads()) if isinstance(device, Cpu) else None)
                )
        return machine

    def for_task(self, task: Task) -> list[DeviceSlot]:
        return [slot.for_task(task) for slot in self.slots.get(task.target, [])]


@dataclass(frozen=True)
class Assignment:
    """A task, with its number in the job and the slot that it is to run on."""

    number: int
    task: Task
    slot: DeviceSlot

    @property
    def key(self) -> tuple[int, Hashable]:
        """The unit of work. A task is done once, or for the target "all" once on every kind of device."""
        return self.number, self.slot.key if self.task.target == EVERY_KIND else None


class TaskQueue:
    """A job's tasks, which the threads of several machines take from."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.tasks = tasks
        self.machines: list[Machine] = []  # every one that has been seen
        self._taken: set[tuple[int, Hashable]] = set()
        self._lock = threading.Lock()
        self.log_has_worked = False

    def take(self, machine: Machine) -> Assignment | None:
        with self._lock:
            if assignment := next(self._open_assignments(machine), None):
                self._taken.add(assignment.key)
            return assignment

    def give_back(self, assignment: Assignment) -> None:
        with self._lock:
            self._taken.remove(assignment.key)

    def has_work(self, machine: Machine) -> bool:
        return any(self._open_assignments(machine))

    def equivalent_slots(self, assignment: Assignment) -> list[DeviceSlot]:
        """Return the slots whose record would satisfy this assignment, with its own first."""
        others = [] if assignment.task.target == EVERY_KIND else self.machines
        slots = [assignment.slot, *(slot for machine in others for slot in machine.for_task(assignment.task))]
        return list({slot.key: slot for slot in slots}.values())

    def undone(self) -> list[Task]:
        """Return the tasks that no machine has taken, or that are still open on some kind of device."""
        waiting = {
            assignment.number for machine in self.machines for assignment in self._open_assignments(machine)
        }
        started = {number for number, _ in self._taken}
        return [task for n, task in enumerate(self.tasks) if n in waiting or n not in started]

    def _open_assignments(self, machine: Machine) -> Iterator[Assignment]:
        every = (
            Assignment(n, task, slot) for n, task in enumerate(self.tasks) for slot in machine.for_task(task)
        )
        return (assignment for assignment in every if assignment.key not in self._taken)
