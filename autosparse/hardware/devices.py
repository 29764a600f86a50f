"""The processors that kernels are built for, described without loading a compiler."""

import functools
import platform
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from autosparse.errors import InputError, InputTypeError
from autosparse.hardware import driver
from autosparse.hardware.isa import EXTENSIONS, MACHINE, VECTOR_UNITS, X86_64_V3, Extension, Operation
from autosparse.hardware.threads import thread_limit


@dataclass(frozen=True)
class Cpu:
    """A processor. Its name keys the log, and its caches (in KiB, for one core) size the panels."""

    backend: ClassVar[str] = "cpu"  # the folder of autosparse/backends that builds its kernels
    codes_values: ClassVar[bool] = True  # whether those can read the values in fewer bytes
    runs_routines: ClassVar[bool] = True  # whether there are kernels for operators with loops of their own

    name: str
    isa: str
    l1: int
    l2: int
    l3: int
    llvm_name: str | None = None  # None asks LLVM for the host's
    flags: tuple[str, ...] = field(default=(), hash=False)  # Linux's names. The log does not keep them

    @property
    def facts(self) -> dict[str, str | int]:
        """As the log keeps them."""
        return {"name": self.name, "isa": self.isa, "l1": self.l1, "l2": self.l2, "l3": self.l3}

    @property
    def profile(self) -> "Cpu | None":
        """The vector unit and caches that the log keeps and the cost model reads, if they are known."""
        return self

    @property
    def last_cache_bytes(self) -> int:
        return self.l3 * 1024

    def thread_limit(self, threads: int | None) -> int:
        """Check the threads that a user allows. None is all that this process may use."""
        return thread_limit(threads)

    def finish_work(self) -> None:
        """Do nothing, since a call on the CPU returns only when it is done."""

    def require_dtype(self, dtype: np.dtype) -> None:
        """Refuse a dtype that kernels for this device lack."""

    @property
    def is_plausible(self) -> bool:
        return self.isa in VECTOR_UNITS and all(
            type(kib) is int and kib > 0 for kib in (self.l1, self.l2, self.l3)
        )

    @property
    def vector_bits(self) -> int:
        return VECTOR_UNITS[self.isa].bits

    @property
    def registers(self) -> int:
        return VECTOR_UNITS[self.isa].registers

    @property
    def extensions(self) -> list[Extension]:
        """The extensions that kernels may use. Without flags, they are those that the vector unit implies."""
        flags = self.flags or VECTOR_UNITS[self.isa].flags
        return [extension for extension in EXTENSIONS[MACHINE] if extension.flag in flags]

    def widest(self, operation: Operation) -> int:
        """Return the bits of the widest vector that an extension offers this operation on, or else 0."""
        return max((extension.operations.get(operation, 0) for extension in self.extensions), default=0)


@dataclass(frozen=True)
class Gpu:
    """A CUDA device. Its name keys the log, and ends with its architecture."""

    backend: ClassVar[str] = "cuda"
    codes_values: ClassVar[bool] = False
    runs_routines: ClassVar[bool] = False
    profile: ClassVar[None] = None
    last_cache_bytes: ClassVar[int] = 32 << 20  # about that of a data-centre GPU

    name: str
    arch: str
    ordinal: int = 0

    def thread_limit(self, threads: int | None) -> int:
        if threads is not None:
            raise InputError(f"threads is for the CPU, and means nothing on a GPU; got {threads!r}")
        return 1

    def require_dtype(self, dtype: np.dtype) -> None:
        if dtype.kind == "c":
            raise InputTypeError(f"dtype must be real on a GPU, got {dtype}")

    def finish_work(self) -> None:
        """Wait for the calls that have been queued."""
        driver.context(self.ordinal).finish_work()

    @classmethod
    def any_of(cls, arch: str) -> "Gpu":
        """Return a GPU on another machine, of which only the architecture is known."""
        if not re.fullmatch(r"sm_[0-9]{2,3}", arch):
            raise InputError(f"arch must name a GPU's architecture, such as sm_80 or sm_90; got {arch!r}")
        return cls(f"any GPU ({arch})", arch)


Device = Cpu | Gpu


def device_for(target: str) -> Device:
    """Return the host for "cpu", the host with generic AVX2 code for "x86-64-v3", or a GPU for "cuda:0"."""
    host = host_cpu()
    if target == "cpu":
        return host
    if cuda := isinstance(target, str) and re.fullmatch(r"cuda(?::([0-9]{1,3}))?", target):
        gpu = driver.context(int(cuda[1]) if cuda[1] else driver.current_ordinal())
        return Gpu(f"{gpu.name} ({gpu.arch})", gpu.arch, gpu.ordinal)
    if target != "x86-64-v3":
        raise InputError(f"unknown target {target!r}: choose from cpu, x86-64-v3, cuda and cuda:N")
    if missing := sorted(set(X86_64_V3) - set(host.flags)):
        raise InputError(f"target 'x86-64-v3' needs {', '.join(missing)}, which {host.name} lacks")
    return replace(host, name=f"{host.name} as {target}", isa="avx2", llvm_name=target, flags=X86_64_V3)


def cpu_for(target: str) -> Cpu:
    """Return the device for a target that must be a CPU."""
    if not isinstance(device := device_for(target), Cpu):
        raise InputError(f"target must be a CPU's here, got {target!r}")
    return device


@functools.cache
def _cpu_info() -> dict[str, str]:
    first_core = _read("/proc/cpuinfo").partition("\n\n")[0]
    return {
        key.strip(): value.strip() for key, _, value in (x.partition(":") for x in first_core.split("\n"))
    }


def instructions() -> set[str]:
    """Return all of the host's flags, by Linux's names."""
    info = _cpu_info()
    return set(info.get("flags", info.get("Features", "")).split())


@functools.cache
def host_cpu() -> Cpu:
    info, flags = _cpu_info(), instructions()
    if MACHINE == "aarch64":
        isa = "neon"
    else:
        isa = "avx512" if "avx512f" in flags else "avx2" if {"avx2", "fma"} <= flags else "sse"
    # Virtual machines give many generations one model name, so the model's numbers go in too.
    numbers = [info[key] for key in ("cpu family", "model", "CPU implementer", "CPU part") if key in info]
    name = f"{info.get('model name', platform.machine())} ({', '.join([*numbers, isa])})"
    usable = tuple(extension.flag for extension in EXTENSIONS[MACHINE] if extension.flag in flags)
    return Cpu(name, isa, _cache_kib(0, 32), _cache_kib(2, 1024), _cache_kib(3, 8192), flags=usable)


def _cache_kib(index: int, typical: int) -> int:
    size = _read(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size")
    return int(size.rstrip("K\n") or typical)


def _read(path: str) -> str:
    file = Path(path)
    return file.read_text() if file.exists() else ""
