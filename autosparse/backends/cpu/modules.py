"""CPU kernels as loaded machine code, from the cache or from the helper process. It never imports TVM."""

import functools
from collections.abc import Callable
from typing import Any

from autosparse.backends.codegen.cache import compiled, is_cached
from autosparse.backends.cpu import building
from autosparse.backends.cpu.layers.spec import LayerSpec
from autosparse.backends.cpu.plan import CpuSpec
from autosparse.errors import CompileError
from autosparse.hardware.devices import Cpu, host_cpu
from autosparse.hardware.isa import MACHINE
from autosparse.ops.structural import Kinds
from autosparse.runtime.ffi import Module
from autosparse.runtime.pool import Code, Pool

_optional_passes: dict[tuple[Callable[..., Any], Kinds], Code | None] = {}


@functools.lru_cache(maxsize=512)
def load_code(spec: CpuSpec) -> Code:
    module = Module.from_object_code(object_code(spec))
    return Code(load_pool(), module["task"], module["merge"] if spec.spare_rows else None)


def object_code(spec: CpuSpec) -> bytes:
    what = f"a {spec.operand_dtype} {spec.formula.kind} kernel for {spec.device.name}"
    return compiled(repr(spec), what, building.kernel_code, spec)


def is_compiled(spec: CpuSpec) -> bool:
    return is_cached(repr(spec))


@functools.lru_cache(maxsize=256)
def load_pass(device: Cpu, function: Callable[..., Any], kinds: Kinds) -> Code:
    """Return one pass of an operator that moves entries, for arguments of these kinds."""
    what = f"the pass {function.__qualname__}"
    code = compiled(_pass_key(device, function, kinds), what, building.pass_code, device, function, kinds)
    return Code(load_pool(), Module.from_object_code(code)["task"])


def load_optional_pass(may_compile: bool, function: Callable[..., Any], kinds: Kinds) -> Code:
    """Return a pass for the host, or raise `CompileError`. A pass that has failed is not tried again."""
    if (key := (function, kinds)) not in _optional_passes:
        if not may_compile and not is_cached(_pass_key(host_cpu(), *key)):
            raise CompileError(f"the pass {function.__qualname__} is not compiled yet")
        try:
            _optional_passes[key] = load_pass(host_cpu(), *key)
        except CompileError:
            _optional_passes[key] = None
    if (code := _optional_passes[key]) is None:
        raise CompileError(f"the pass {function.__qualname__} cannot be compiled here")
    return code


def _pass_key(device: Cpu, function: Callable[..., Any], kinds: Kinds) -> str:
    return f"{function.__module__}.{function.__qualname__} {kinds} {device}"


def is_past_first_kernel() -> bool:
    """Return whether this process has asked for a kernel's code more than once."""
    loads = load_code.cache_info()
    return loads.hits + loads.misses > 1


@functools.lru_cache(maxsize=512)
def load_layer(spec: LayerSpec) -> Code:
    code = compiled(repr(spec), f"a layer's {spec.precision} kernel", building.layer_code, spec)
    return Code(load_pool(), Module.from_object_code(code)["task"])


@functools.cache
def load_pool() -> Pool:
    return Pool(Module.from_object_code(compiled(f"pool {MACHINE}", "the thread pool", building.pool_code)))


def pool_is_loaded() -> bool:
    return load_pool.cache_info().currsize > 0
