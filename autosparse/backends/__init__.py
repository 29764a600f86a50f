"""The back ends, which join an operator to a format on one kind of device. `base` has their contract."""

import functools
from importlib import import_module

from autosparse.backends.base import Backend
from autosparse.hardware.devices import Device


def backend_for(device: Device) -> Backend:
    return _load(device.backend)


@functools.cache
def _load(name: str) -> Backend:
    """A back end is imported when a device first needs it."""
    return import_module(f"{__name__}.{name}.backend").BACKEND
