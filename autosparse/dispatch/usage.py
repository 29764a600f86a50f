"""Where a model's time goes, by workload."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from autosparse.hardware.devices import Device
from autosparse.knobs import Config
from autosparse.schedule.pin import Pin
from autosparse.schedule.workload import Workload


@dataclass
class WorkloadCost:
    workload: Workload
    pin: Pin
    cost: float  # in any unit that the other uses share
    adopt: Callable[[Config], None] = field(default=lambda config: None)  # serves later calls with the winner
    reinstate: Callable[[], None] = field(default=lambda: None)  # serves them with this call's kernel again


USES: ContextVar[list[WorkloadCost] | None] = ContextVar("uses", default=None)


@contextmanager
def recording() -> Iterator[list[WorkloadCost]]:
    """Time each call of an operator in this block, and add its cost to the list."""
    token = USES.set(uses := list[WorkloadCost]())
    try:
        yield uses
    finally:
        USES.reset(token)


def seconds_of(call: Callable[[], object], device: Device) -> float:
    """Time a call that has been made before, and so has no kernel to build."""
    device.finish_work()
    start = time.perf_counter()
    call()
    device.finish_work()
    return time.perf_counter() - start
