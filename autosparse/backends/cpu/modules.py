"""The CPU code generator. It imports TVM when a kernel is first wanted."""

import functools
import re
from collections.abc import Callable
from typing import Any

from autosparse.backends.codegen.cache import cached, compiling, source_digest
from autosparse.backends.cpu.plan import CpuSpec
from autosparse.hardware.devices import Cpu
from autosparse.ops.structural import Kinds
from autosparse.runtime.launch import Code
from autosparse.runtime.pool import Pool, pool_source
from autosparse.runtime.shutdown import acquire_at_exit

PORTABLE = Cpu("any", "sse", 32, 1024, 8192, llvm_name="generic")  # for passes that gain nothing from vectors

acquire_at_exit(compiling)


@functools.lru_cache(maxsize=128)
def load_code(spec: CpuSpec) -> Code:
    """The kernel, from the cache on disk or newly generated."""
    module = named_module(spec, "")
    return Code(load_pool(), module["task"], module["merge"] if spec.spare_rows else None)


@functools.lru_cache(maxsize=64)
def load_pass(device: Cpu, function: Callable[..., Any], kinds: Kinds) -> Code:
    """One pass of a structural operator, for arguments of these kinds."""
    return Code(load_pool(), named_pass(device, function, kinds, "")["task"], None)


def named_module(spec: CpuSpec, name: str) -> Any:
    """Its functions are `name_task` and `name_merge`, so that several can be linked together."""

    def generate() -> dict[str, Any]:
        from autosparse.backends.cpu.codegen import kernel

        return kernel.generate(spec)

    return _load(repr(spec), spec.device, generate, name)


def named_pass(device: Cpu, function: Callable[..., Any], kinds: Kinds, name: str) -> Any:
    def generate() -> dict[str, Any]:
        from autosparse.backends.cpu.codegen import passes

        return passes.generate(function, kinds)

    return _load(f"{function.__module__} {function.__qualname__} {kinds}", device, generate, name)


def _load(what: str, device: Cpu, generate: Callable[[], dict[str, Any]], name: str) -> Any:
    with compiling:
        load_pool()
        from autosparse.backends.codegen import compiler

        target = compiler.llvm_target(device)
        key = f"{what} {target} {compiler.tvm.__version__} {source_digest()}"
        ir = cached(key, lambda: compiler.build(generate(), target).inspect_source("ll").encode())
        return compiler.load_ir(_renamed(ir.decode(), name and f"{name}_"))


def pool_module(prefix: str = "", extra_source: str = "") -> Any:
    """Compile the pool, with more LLVM IR if given. The names of its functions get the prefix."""
    with compiling:
        from autosparse.backends.codegen import compiler

        return compiler.load_portable_ir(_renamed(pool_source() + extra_source, prefix))


def _renamed(ir: str, prefix: str) -> str:
    return re.sub(r"@__tvm_ffi_(?!_)", f"@__tvm_ffi_{prefix}", ir) if prefix else ir


@functools.cache
def load_pool() -> Pool:
    return Pool(pool_module())


def compiler_is_loaded() -> bool:
    return load_pool.cache_info().currsize > 0


def source_of(spec: CpuSpec) -> str:
    """Return the kernel as TVMScript."""
    with compiling:
        from autosparse.backends.cpu.codegen import kernel

        return "\n\n".join(function.script() for function in kernel.generate(spec).values())
