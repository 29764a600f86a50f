"""The processors that kernels are built for, described without loading a compiler."""

import functools
import math
import os
import platform
import re
from dataclasses import dataclass, replace
from pathlib import Path

from autosparse import driver
from autosparse.errors import InputError

# Instruction set: (bits in a vector, vector registers).
_VECTOR_UNITS = {"avx512": (512, 32), "avx2": (256, 16), "sse": (128, 16), "neon": (128, 32)}

_X86_64_V3 = "sse4_1 sse4_2 ssse3 popcnt avx avx2 bmi1 bmi2 f16c fma abm movbe"
_COMPILED = r"avx.*|s?sse.*|fma4?|f16c|bmi.|popcnt|abm|movbe|adx|gfni|asimd.*|sve.*|fphp|bf16|i8mm|atomics"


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
    def facts(self) -> dict[str, str | int]:
        """As the log keeps them."""
        return {"name": self.name, "isa": self.isa, "l1": self.l1, "l2": self.l2, "l3": self.l3}

    @property
    def is_plausible(self) -> bool:
        return self.isa in _VECTOR_UNITS and all(
            type(kib) is int and kib > 0 for kib in (self.l1, self.l2, self.l3)
        )

    @property
    def vector_bits(self) -> int:
        return _VECTOR_UNITS[self.isa][0]

    @property
    def registers(self) -> int:
        return _VECTOR_UNITS[self.isa][1]


@dataclass(frozen=True)
class Gpu:
    """Its name keys the log, and ends with its architecture."""

    name: str
    arch: str
    ordinal: int = 0

    @classmethod
    def any_of(cls, arch: str) -> "Gpu":
        """One on another machine, of which no more is known."""
        if not re.fullmatch(r"sm_[0-9]{2,3}", arch):
            raise InputError(f"arch must name a GPU's architecture, such as sm_80 or sm_90; got {arch!r}")
        return cls(f"any GPU ({arch})", arch)


def device_for(target: str) -> Cpu | Gpu:
    """The host for "cpu"; the host held to generic AVX2 code for "x86-64-v3"; a GPU for "cuda:0"."""
    host = host_cpu()
    if target == "cpu":
        return host
    if cuda := isinstance(target, str) and re.fullmatch(r"cuda(?::([0-9]{1,3}))?", target):
        gpu = driver.context(int(cuda[1] or 0))
        return Gpu(f"{gpu.name} ({gpu.arch})", gpu.arch, gpu.ordinal)
    if target != "x86-64-v3":
        raise InputError(f"unknown target {target!r}: choose from cpu, x86-64-v3, cuda and cuda:N")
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
def _cpu_info() -> dict[str, str]:
    first_core = _read("/proc/cpuinfo").partition("\n\n")[0]
    return {
        key.strip(): value.strip() for key, _, value in (x.partition(":") for x in first_core.split("\n"))
    }


def instructions() -> set[str]:
    """The host's extensions that a compiler may use, by Linux's names."""
    info = _cpu_info()
    return {
        flag for flag in info.get("flags", info.get("Features", "")).split() if re.fullmatch(_COMPILED, flag)
    }


def instructions_of(cpu: Cpu) -> set[str]:
    return set(_X86_64_V3.split()) if cpu.llvm_name else instructions()


@functools.cache
def host_cpu() -> Cpu:
    info, flags = _cpu_info(), instructions()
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
