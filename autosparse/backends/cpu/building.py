"""Building CPU kernels with TVM, which each function here imports into the process that calls it.

Only Relax, which has TVM anyway, calls them in the user's process. Others go through `runtime.service`.
"""

import re
from collections.abc import Callable
from typing import Any

from autosparse.backends.codegen.cache import compiling
from autosparse.backends.cpu.layers.spec import LayerSpec
from autosparse.backends.cpu.plan import CpuSpec
from autosparse.hardware.devices import Cpu
from autosparse.ops.structural import Kinds
from autosparse.runtime.pool import pool_source
from autosparse.runtime.shutdown import acquire_at_exit

PORTABLE = Cpu("any", "sse", 32, 1024, 8192, llvm_name="generic")  # for passes that gain nothing from vectors

acquire_at_exit(compiling)


def kernel_module(spec: CpuSpec, name: str = "") -> Any:
    """With a name, its functions are `name_task` and `name_merge`, so that several can be linked together."""
    with compiling:
        from autosparse.backends.cpu.codegen import kernel

        return _build(kernel.generate(spec), spec.device, name)


def pass_module(device: Cpu, function: Callable[..., Any], kinds: Kinds, name: str = "") -> Any:
    with compiling:
        from autosparse.backends.cpu.codegen import passes

        return _build(passes.generate(function, kinds), device, name)


def layer_module(spec: LayerSpec, name: str = "") -> Any:
    with compiling:
        from autosparse.backends.cpu.layers.codegen import kernel

        return _build(kernel.generate(spec), spec.device, name)


def pool_module(prefix: str = "", extra_source: str = "") -> Any:
    """Compile the pool, with more LLVM IR if given. The names of its functions get the prefix."""
    with compiling:
        from autosparse.backends.codegen import compiler

        return compiler.load_portable_ir(_renamed(pool_source() + extra_source, prefix))


def kernel_code(spec: CpuSpec, name: str = "") -> bytes:
    return _object_code(kernel_module(spec, name))


def pass_code(device: Cpu, function: Callable[..., Any], kinds: Kinds) -> bytes:
    return _object_code(pass_module(device, function, kinds))


def layer_code(spec: LayerSpec) -> bytes:
    return _object_code(layer_module(spec))


def code_of(functions: dict[str, Any], device: Cpu) -> bytes:
    return _object_code(_build(functions, device, ""))


def pool_code() -> bytes:
    return _object_code(pool_module(extra_source=pool_source("python_caller.ll")))


def source_of(spec: CpuSpec) -> str:
    """Return the kernel as TVMScript."""
    from autosparse.backends.cpu.codegen import kernel

    return "\n\n".join(function.script() for function in kernel.generate(spec).values())


def _build(functions: dict[str, Any], device: Cpu, name: str) -> Any:
    from autosparse.backends.codegen import compiler

    module = compiler.build(functions, compiler.llvm_target(device))
    return compiler.load_ir(_renamed(module.inspect_source("ll"), f"{name}_")) if name else module


def _object_code(module: Any) -> bytes:
    from autosparse.backends.codegen import compiler

    return compiler.object_code(module)


def _renamed(ir: str, prefix: str) -> str:
    return re.sub(r"@__tvm_ffi_(?!_)", f"@__tvm_ffi_{prefix}", ir)
