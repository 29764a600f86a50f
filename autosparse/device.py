"""The processor that kernels are built for, described without loading a compiler."""

import functools
import math
import os
import platform
from dataclasses import dataclass, replace
from pathlib import Path

from autosparse.errors import InputError

# Instruction set: (bits in a vector, vector registers).
_VECTOR_UNITS = {"avx512": (512, 32), "avx2": (256, 16), "sse": (128, 16), "neon": (128, 32)}


@dataclass(frozen=True)
class Cpu:
    """A processor. Its name keys the log, and its caches (in KiB, for one core) size the panels."""

    name: str
    isa: str
    l1: int
    l2: int
    l3: int
    llvm_name: str | None = None  # None asks LLVM for the host's

    @property
    def vector_bits(self) -> int:
        return _VECTOR_UNITS[self.isa][0]

    @property
    def registers(self) -> int:
        return _VECTOR_UNITS[self.isa][1]


def device_for(target: str) -> Cpu:
    """The host for "cpu"; for "x86-64-v3", the host held to generic AVX2 code."""
    host = _host()
    if target == "cpu":
        return host
    if target != "x86-64-v3":
        raise InputError(f"unknown target {target!r}: this version has 'cpu' and 'x86-64-v3'")
    if host.isa not in ("avx2", "avx512"):
        raise InputError(f"target 'x86-64-v3' needs AVX2, which {host.name} lacks")
    return replace(host, name=f"{host.name} as {target}", isa="avx2", llvm_name=target)


def allowed_threads() -> int:
    """The cores that this process may use, under its affinity mask and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _quota() or cores)


@functools.cache
def _quota() -> int | None:
    match _read("/sys/fs/cgroup/cpu.max").split():
        case [quota, period] if quota != "max":
            return math.ceil(int(quota) / int(period))
    return None


@functools.cache
def _host() -> Cpu:
    first_core = _read("/proc/cpuinfo").partition("\n\n")[0]
    info = {
        key.strip(): value.strip() for key, _, value in (x.partition(":") for x in first_core.split("\n"))
    }
    flags = set(info.get("flags", "").split())
    if platform.machine() in ("aarch64", "arm64"):
        isa = "neon"
    else:
        isa = "avx512" if "avx512f" in flags else "avx2" if {"avx2", "fma"} <= flags else "sse"
    # Virtual machines give many generations one model name, so the model's numbers go in too.
    numbers = [info[key] for key in ("cpu family", "model", "CPU implementer", "CPU part") if key in info]
    name = f"{info.get('model name', platform.machine())} ({', '.join([*numbers, isa])})"
    return Cpu(name, isa, l1=_cache_kib(0, 32), l2=_cache_kib(2, 1024), l3=_cache_kib(3, 8192))


def _cache_kib(index: int, typical: int) -> int:
    size = _read(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size")
    return int(size.rstrip("K\n") or typical)


def _read(path: str) -> str:
    file = Path(path)
    return file.read_text() if file.exists() else ""
