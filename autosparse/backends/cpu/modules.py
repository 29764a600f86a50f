"""CPU kernels as loaded machine code, from the cache or from the helper process. It never imports TVM."""

import functools
from collections.abc import Callable
from typing import Any

from autosparse.backends.codegen.cache import compiled, is_cached
from autosparse.backends.cpu import building
from autosparse.backends.cpu.plan import CpuSpec
from autosparse.errors import CompileError
from autosparse.hardware.devices import Cpu
from autosparse.hardware.isa import MACHINE
from autosparse.ops.structural import Kinds
from autosparse.runtime.ffi import Module
from autosparse.runtime.pool import Code, Pool


@functools.lru_cache(maxsize=512)
def load_code(spec: CpuSpec) -> Code:
    module = Module.from_object_code(object_code(spec))
    return Code(load_pool(), module["task"], module["merge"] if spec.spare_rows else None)


def object_code(spec: CpuSpec) -> bytes:
    what = f"a {spec.operand_dtype} {spec.formula.kind} kernel for {spec.device.name}"
    return compiled(repr(spec), what, building.kernel_code, spec)


def is_compiled(spec: CpuSpec) -> bool:
    return is_cached(repr(spec))


@functools.lru_cache(maxsize=64)
def load_pass(device: Cpu, function: Callable[..., Any], kinds: Kinds) -> Code:
    """Return one pass of an operator that moves entries, for arguments of these kinds."""
    name = f"{function.__module__}.{function.__qualname__}"
    code = compiled(
        f"{name} {kinds} {device}", f"the pass {name}", building.pass_code, device, function, kinds
    )
    return Code(load_pool(), Module.from_object_code(code)["task"])


@functools.lru_cache(maxsize=64)
def load_pass_if_possible(device: Cpu, function: Callable[..., Any], kinds: Kinds) -> Code | None:
    """Return None where it is not cached and cannot be compiled, for callers that NumPy can serve."""
    try:
        return load_pass(device, function, kinds)
    except CompileError:
        return None


@functools.cache
def load_pool() -> Pool:
    return Pool(Module.from_object_code(compiled(f"pool {MACHINE}", "the thread pool", building.pool_code)))


def pool_is_loaded() -> bool:
    return load_pool.cache_info().currsize > 0
