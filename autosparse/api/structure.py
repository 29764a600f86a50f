"""What tensors that differ only in their values share."""

from __future__ import annotations

from typing import Any

from autosparse.dispatch.dispatcher import Dispatcher
from autosparse.matrix.pattern import Pattern
from autosparse.schedule.pin import Pin


class Structure:
    """A pattern, with its name and the kernels that have been chosen for it."""

    def __init__(self, dispatcher: Dispatcher, name: str = "") -> None:
        self.dispatcher, self.pattern, self.pin, self.name = (
            dispatcher,
            dispatcher.pattern,
            dispatcher.pin,
            name,
        )
        self.attachments: dict[str, Any] = {}  # for a front end, which keeps there what it derives from it
        self.transposes: dict[bool, Structure] = {}  # by whether they keep the pin

    @classmethod
    def of(cls, pattern: Pattern, pin: Pin | None = None, name: str = "") -> Structure:
        return cls(Dispatcher(pattern, pin), name)

    def transposed(self, keep_pin: bool, in_torch: bool) -> Structure:
        if keep_pin not in self.transposes:
            other = self.dispatcher.transposed(in_torch)
            self.transposes[keep_pin] = (
                Structure.of(other.pattern, self.pin) if keep_pin else Structure(other)
            )
        return self.transposes[keep_pin]
