"""NVIDIA's driver, through ctypes. It comes with every GPU, so nothing else is needed to find and use one."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_void_p
from typing import Any

from autosparse.errors import DeviceError, InputError

_L2_BYTES, _MAJOR, _MINOR = 38, 75, 76  # of CUdevice_attribute
_NOT_READY = 600
_ELSEWHERE = "or tune on another machine with `autosparse tune --target cuda --arch sm_90 --bundle DIR`"


class Context:
    """A GPU's primary context, which torch, CuPy and the kernels share. In a `with` block it is current."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal, self._library = ordinal, _library()
        if ordinal >= (count := self._ask(c_int, "cuDeviceGetCount")):
            raise InputError(f"there is no GPU cuda:{ordinal}: this machine has {count}")
        self._device = self._ask(c_int, "cuDeviceGet", ordinal)
        self._call("cuDeviceGetName", name := ctypes.create_string_buffer(256), len(name), self._device)
        self.name = name.value.decode()
        self.l2_bytes, major, minor = (
            self._ask(c_int, "cuDeviceGetAttribute", n, self._device) for n in (_L2_BYTES, _MAJOR, _MINOR)
        )
        self.arch = f"sm_{major}{minor}"

    @property
    def address(self) -> str:
        """On the PCI bus. Unlike the ordinal, it is the same in every process."""
        self._call("cuDeviceGetPCIBusId", text := ctypes.create_string_buffer(32), len(text), self._device)
        return text.value.decode()

    @functools.cached_property
    def _handle(self) -> c_void_p:
        return c_void_p(self._ask(c_void_p, "cuDevicePrimaryCtxRetain", self._device))

    def __enter__(self) -> None:
        self._call("cuCtxPushCurrent_v2", self._handle)

    def __exit__(self, *exception: object) -> None:
        self._library.cuCtxPopCurrent_v2(byref(c_void_p()))

    def allocate(self, size: int) -> int:
        with self:
            return self._ask(c_void_p, "cuMemAlloc_v2", c_size_t(max(size, 1)))

    def free(self, address: int) -> None:
        """Once no stream can still be reading it. After a fault or a fork there is nothing to free."""
        if self._library.cuCtxPushCurrent_v2(self._handle) == 0:
            self._library.cuCtxSynchronize()
            self._library.cuMemFree_v2(c_void_p(address))
            self.__exit__()

    def upload(self, target: int, source: int, size: int) -> None:
        with self:
            self._call("cuMemcpyHtoD_v2", c_void_p(target), c_void_p(source), c_size_t(size))
            self._call("cuStreamSynchronize", None)  # the copy may return early, and other streams not wait

    def download(self, target: int, source: int, size: int) -> None:
        with self:
            self._call("cuMemcpyDtoH_v2", c_void_p(target), c_void_p(source), c_size_t(size))

    def clear(self, address: int, size: int) -> None:
        """On the default stream, without waiting."""
        with self:
            self._call("cuMemsetD8Async", c_void_p(address), 0, c_size_t(size), None)

    def seconds_of(self, work: Callable[[], object]) -> float:
        """The device's time for what `work` puts on the default stream."""
        start, stop = self._events
        with self:
            self._call("cuEventRecord", start, None)
            work()
            self._call("cuEventRecord", stop, None)
            self._call("cuEventSynchronize", stop)
            return self._ask(c_float, "cuEventElapsedTime", start, stop) / 1000

    def seconds_if_queued(self, work: Callable[[], object]) -> tuple[float, bool]:
        """Also whether all of it was queued before the device began: if not, the host's time may be in it."""
        in_time = []

        def queue() -> None:
            work()
            in_time.append(self._library.cuEventQuery(self._events[0]) == _NOT_READY)

        return self.seconds_of(queue), in_time[0]

    @functools.cached_property
    def _events(self) -> list[c_void_p]:
        with self:
            return [c_void_p(self._ask(c_void_p, "cuEventCreate", 0)) for _ in range(2)]

    def _ask(self, kind: Any, function: str, *args: Any) -> Any:
        self._call(function, byref(answer := kind()), *args)
        return answer.value

    def _call(self, function: str, *args: Any) -> None:
        if status := getattr(self._library, function)(*args):
            raise DeviceError(
                f"{function} failed on cuda:{self.ordinal}: {_explained(self._library, status)}"
            )


context = functools.cache(Context)


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise InputError(
            f"target 'cuda' needs an NVIDIA GPU, and there is no driver for one: install it, {_ELSEWHERE}"
        ) from None
    if status := library.cuInit(0):
        cause = _explained(library, status)
        raise InputError(f"target 'cuda' found no usable GPU ({cause}): check `nvidia-smi`, {_ELSEWHERE}")
    return library


def _explained(library: ctypes.CDLL, status: int) -> str:
    library.cuGetErrorString(status, byref(text := c_char_p()))
    return text.value.decode() if text.value else f"error {status}"
