"""The CPU code generator. It imports TVM when a kernel is first wanted."""

import functools
from collections.abc import Callable
from typing import Any

from autosparse.codegen.cache import cached, compiling, source_digest
from autosparse.device import Cpu
from autosparse.runtime.passes import Kinds
from autosparse.runtime.pool import Pool, pool_source
from autosparse.runtime.program import Code
from autosparse.schedule.cpu.plan import Spec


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
    with compiling:
        load_pool()
        from autosparse.codegen import compiler

        target = compiler.llvm_target(device)
        key = f"{name} {target} {compiler.tvm.__version__} {source_digest()}"
        ir = cached(key, lambda: compiler.build(generate(), target).inspect_source("ll").encode())
        return compiler.load_ir(ir.decode())


@functools.cache
def load_pool() -> Pool:
    with compiling:
        from autosparse.codegen import compiler

        return Pool(compiler.load_portable_ir(pool_source()))


def compiler_is_loaded() -> bool:
    return load_pool.cache_info().currsize > 0
