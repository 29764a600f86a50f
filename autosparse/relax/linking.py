"""Calls of kernels from Relax.

A kernel joins a module as machine code, with autosparse's thread pool. So `tvm.compile` never lowers the
kernel's loops, which its default pipeline can get wrong, and the kernel keeps its own target.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autosparse.backends.codegen.compiler import tvm
from autosparse.backends.cpu import building
from autosparse.backends.cpu.layers.spec import LayerSpec
from autosparse.backends.cpu.plan import CpuSpec
from autosparse.hardware.devices import Cpu
from autosparse.ops.structural import Kinds
from autosparse.relax.launcher import launcher_source

relax = __import__("tvm.relax").relax

_PREFIX = "autosparse_"

_modules: dict[str, Any] = {}  # by function name; never unloaded, as the pool's workers may be running them
_devices: dict[str, Cpu] = {}  # the CPU that each kernel was built for, by the kernel's name


def link(module: Any) -> Any:
    """Add the kernels that `emit` has called to a module, which `tvm.compile` then takes."""
    called: set[str] = set()

    def note(expr: Any) -> None:
        if isinstance(expr, relax.ExternFunc) and expr.global_symbol in _modules:
            called.add(str(expr.global_symbol))

    for function in module.functions.values():
        if isinstance(function, relax.Function):
            relax.analysis.post_order_visit(function, note)
    external = list(module.attrs.get("external_mods", [])) if module.attrs else []
    for wanted in (_modules[name] for name in sorted(called)):
        if not any(wanted.same_as(other) for other in external):
            external.append(wanted)
    return module.with_attr("external_mods", external) if external else module


def kernel_named(spec: CpuSpec) -> str:
    """Build the kernel for a spec, and return the name by which Relax calls it."""
    return _named(repr(spec), spec.device, lambda name: building.kernel_module(spec, name))


def layer_named(spec: LayerSpec) -> str:
    """Build the kernel of a pruned layer, and return the name by which Relax calls it."""
    return _named(repr(spec), spec.device, lambda name: building.layer_module(spec, name))


def pass_named(device: Cpu, function: Callable[..., Any], kinds: Kinds) -> str:
    """Build a pass, and return the name by which Relax calls it."""
    key = f"{function.__module__} {function.__qualname__} {kinds} {device}"
    return _named(key, device, lambda name: building.pass_module(device, function, kinds, name))


def launch(
    builder: Any,
    kernel: str,
    tasks: Any,
    threads: int,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    fault: str = "",
) -> list[Any]:
    """Emit a call of a kernel, and return its results. `outputs` are their types.

    If a task reports a fault, the call fails with the message `fault`.
    """
    launcher, message = _launcher_for(_devices[kernel]), []
    if fault:
        launcher += "_or_fail"
        message.append(constant_of(np.frombuffer(f"{fault}\0".encode(), np.uint8)))
    arguments = [*message, relax.ExternFunc(kernel), *map(_as_expr, (tasks, threads, *inputs))]
    result = builder.emit(relax.call_dps_packed(launcher, arguments, list(outputs)))
    return [result] if len(outputs) == 1 else [builder.emit(result[n]) for n in range(len(outputs))]


def constant_of(array: np.ndarray) -> Any:
    """Return an array as a Relax constant. Without the dtype, `relax.const` would narrow 64-bit numbers."""
    return relax.const(array, array.dtype.name)


def shape_of(tensor: Any) -> tuple[Any, ...]:
    """Return a tensor's shape, as Python integers where the sizes are known and otherwise as symbols."""
    return tuple(int(n) if isinstance(n, tvm.tirx.IntImm) else n for n in tensor.ty.shape.values)


def dtype_of(tensor: Any) -> str:
    return str(getattr(tensor.ty.dtype, "dtype", tensor.ty.dtype))


def sizes_tensor(builder: Any, sizes: Sequence[Any]) -> Any:
    """Return an int64 tensor of these sizes, which is computed at run time if any is symbolic."""
    if all(isinstance(size, int) for size in sizes):
        return constant_of(np.array(sizes, np.int64))
    kinds = (*["size"] * len(sizes), "int64")
    name = pass_named(building.PORTABLE, _store_sizes, kinds)
    return launch(builder, name, 1, 1, sizes, [relax.TensorType((len(sizes),), "int64")])[0]


def _store_sizes(k: Any, *arguments: Any) -> None:
    for n, size in enumerate(arguments[:-1]):
        arguments[-1][n] = size


def _named(key: str, device: Cpu, load: Callable[[str], Any]) -> str:
    name = _name_for(key)
    if f"{name}_task" not in _modules:
        _devices[f"{name}_task"] = device
        _modules[f"{name}_task"] = load(name)
    return f"{name}_task"


def _launcher_for(device: Cpu) -> str:
    """Return the name of a function that runs kernels, if the processor has this device's extensions."""
    prefix = _name_for(repr(device.extensions)) + "_"
    launcher = f"{prefix}launch"
    if launcher not in _modules:
        module = building.pool_module(prefix, launcher_source(device.extensions))
        _modules.update({launcher: module, f"{launcher}_or_fail": module})
    return launcher


def _name_for(key: str) -> str:
    return _PREFIX + hashlib.sha256(key.encode()).hexdigest()[:16]


def _as_expr(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return constant_of(value)
    return tvm.tirx.IntImm("int64", value) if isinstance(value, int) else value
