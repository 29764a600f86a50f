"""A GPU's context, memory and clock, through NVIDIA's cuda-bindings, which is imported at the first use."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from autosparse.concurrency.lazy import cached_property
from autosparse.errors import DeviceError, InputError

INSTALL_ADVICE = 'install autosparse with its `cuda` extra, as in `pip install ".[cuda]"`'

_ELSEWHERE = "or tune on another machine with `autosparse tune --target cuda --arch sm_90 --bundle DIR`"


class Context:
    """A GPU's primary context, which torch and CuPy use too. It is current inside a `with` block."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal, self.api = ordinal, _api()
        api = self.api
        if ordinal >= (count := self.checked(api.cuDeviceGetCount)):
            raise InputError(f"there is no GPU cuda:{ordinal}: this machine has {count}")
        self._device = self.checked(api.cuDeviceGet, ordinal)
        self.name = _text(self.checked(api.cuDeviceGetName, 256, self._device))
        self.l2_bytes = self._attribute("L2_CACHE_SIZE")
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self.arch = f"sm_{major}{minor}"

    @property
    def bus_id(self) -> str:
        """The GPU's place on the PCI bus. Unlike the ordinal, it is the same in every process."""
        return _text(self.checked(self.api.cuDeviceGetPCIBusId, 32, self._device))

    @cached_property
    def handle(self) -> Any:
        return self.checked(self.api.cuDevicePrimaryCtxRetain, self._device)

    def __enter__(self) -> None:
        self.checked(self.api.cuCtxPushCurrent, self.handle)

    def __exit__(self, *exception: object) -> None:
        self.api.cuCtxPopCurrent()

    def checked(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function of the driver, and return its result if it has one."""
        status, *results = function(*args)
        if status:
            raise self.error(function.__name__, status)
        return results[0] if results else None

    def error(self, action: str, status: Any) -> DeviceError:
        return DeviceError(f"{action} failed on cuda:{self.ordinal}: {_explained(self.api, status)}")

    def load(self, cubin: bytes, names: list[str]) -> list[Any]:
        """Return these functions of a cubin. It stays loaded, since a stream or CUDA graph may use it."""
        with self:
            module = self.checked(self.api.cuModuleLoadData, cubin)
            return [self.checked(self.api.cuModuleGetFunction, module, name.encode()) for name in names]

    def allocate(self, size: int) -> int:
        with self:
            return int(self.checked(self.api.cuMemAlloc, size))

    def free(self, address: int) -> None:
        """Free memory once no stream can still use it. After a fault or a fork there is nothing to free."""
        self.finish_work()
        self._unchecked(self.api.cuMemFree, address)

    def finish_work(self) -> None:
        """Wait for every stream. This raises nothing, so that a finalizer can call it."""
        self._unchecked(self.api.cuCtxSynchronize)

    def upload(self, target: int, source: int, size: int) -> None:
        with self:
            self.checked(self.api.cuMemcpyHtoD, target, source, size)
            self.checked(self.api.cuStreamSynchronize, 0)  # the copy may return before it is complete

    def download(self, target: int, source: int, size: int) -> None:
        with self:
            self.checked(self.api.cuMemcpyDtoH, target, source, size)

    def fill(self, address: int, size: int, byte: int) -> None:
        """Queue the filling of some memory on the default stream."""
        with self:
            self.checked(self.api.cuMemsetD8Async, address, byte, size, 0)

    def time(self, work: Callable[[], object]) -> tuple[float, bool]:
        """Return the device's seconds for what `work` queues on the default stream.

        Also return whether all of it was queued before the device began. If not, it includes host time.
        """
        api, (start, stop) = self.api, self._events
        with self:
            self.checked(api.cuEventRecord, start, 0)
            work()
            self.checked(api.cuEventRecord, stop, 0)
            host_was_ahead = api.cuEventQuery(start)[0] == api.CUresult.CUDA_ERROR_NOT_READY
            self.checked(api.cuEventSynchronize, stop)
            return self.checked(api.cuEventElapsedTime, start, stop) / 1000, host_was_ahead

    @cached_property
    def _events(self) -> list[Any]:
        with self:
            return [self.checked(self.api.cuEventCreate, 0) for _ in range(2)]

    def _attribute(self, name: str) -> int:
        attribute = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return self.checked(self.api.cuDeviceGetAttribute, attribute, self._device)

    def _unchecked(self, function: Callable[..., Any], *args: Any) -> None:
        if not self.api.cuCtxPushCurrent(self.handle)[0]:
            function(*args)
            self.api.cuCtxPopCurrent()


context = functools.cache(Context)


def current_ordinal() -> int:
    """Return the GPU that this thread has chosen through torch, CuPy or CUDA itself, or else 0."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():  # it may defer making its choice current
        return torch.cuda.current_device()
    status, device = _api().cuCtxGetDevice()
    return 0 if status else int(device)


@functools.cache
def _api() -> Any:
    try:
        api = import_module("cuda.bindings.driver")
    except ImportError:
        raise InputError(f"a GPU needs cuda-bindings: {INSTALL_ADVICE}, {_ELSEWHERE}") from None
    try:
        [status] = api.cuInit(0)
    except RuntimeError:
        raise InputError(
            f"target 'cuda' needs an NVIDIA GPU, and there is no driver for one: install it, {_ELSEWHERE}"
        ) from None
    if status:
        cause = _explained(api, status)
        raise InputError(f"target 'cuda' found no usable GPU ({cause}): check `nvidia-smi`, {_ELSEWHERE}")
    return api


def _explained(api: Any, status: Any) -> str:
    _, text = api.cuGetErrorString(status)
    return text.decode() if text else f"error {int(status)}"


def _text(buffer: bytes) -> str:
    return buffer.partition(b"\0")[0].decode()
