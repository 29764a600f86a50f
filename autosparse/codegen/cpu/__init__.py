"""The CPU code generator. It imports TVM when a kernel is first wanted."""

import functools
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autosparse.codegen.cache import cached
from autosparse.device import Cpu
from autosparse.runtime.passes import Kinds
from autosparse.runtime.pool import Pool, pool_source
from autosparse.runtime.program import Code
from autosparse.schedule.plan import Spec

# Logged with each trial. Raise it when a config's speed changes enough to make old timings mislead.
GENERATOR_VERSION = 1

# A fork waits for the compiler, so that the child does not inherit it half way through a job.
_compiling = threading.RLock()
os.register_at_fork(
    before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
)


@functools.lru_cache(maxsize=128)
def load_code(spec: Spec) -> Code:
    """The kernel, from the cache on disk or newly generated."""

    def generate() -> dict[str, Any]:
        from autosparse.codegen.cpu import kernel

        return kernel.generate(spec)

    module = _load(repr(spec), spec.device, generate)
    return Code(load_pool(), module["task"], module["merge"] if spec.spare_rows else None)


@functools.lru_cache(maxsize=64)
def load_pass(device: Cpu, function: Callable[..., Any], kinds: Kinds) -> Code:
    """One pass of a structural operator, for arguments of these kinds."""

    def generate() -> dict[str, Any]:
        from autosparse.codegen.cpu import passes

        return passes.generate(function, kinds)

    module = _load(f"{function.__module__} {function.__qualname__} {kinds}", device, generate)
    return Code(load_pool(), module["task"], None)


def _load(name: str, device: Cpu, generate: Callable[[], dict[str, Any]]) -> Any:
    with _compiling:
        load_pool()
        from autosparse.codegen import compiler

        target = compiler.llvm_target(device)
        key = f"{name} {target} {compiler.tvm.__version__} {_source_digest()}"
        return compiler.load_ir(cached(key, lambda: compiler.build(generate(), target).inspect_source("ll")))


@functools.cache
def load_pool() -> Pool:
    with _compiling:
        from autosparse.codegen import compiler

        return Pool(compiler.load_portable_ir(pool_source()))


def compiler_is_loaded() -> bool:
    return load_pool.cache_info().currsize > 0


@functools.cache
def _source_digest() -> str:
    """Changes with any file that a kernel's code comes from."""
    package = Path(__file__).parents[2]
    folders = ("codegen", "formats", "ops", "schedule")
    files = sorted(f for name in folders for f in (package / name).rglob("*") if f.suffix in (".py", ".ll"))
    files.append(package / "frame.py")
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
