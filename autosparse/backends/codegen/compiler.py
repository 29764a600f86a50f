"""TVM, imported without its side effect, and the steps from a function to loaded machine code."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autosparse.hardware.devices import Cpu
from autosparse.hardware.isa import EXTENSIONS, MACHINE, UNCONFIRMED

_hook = sys.excepthook
import tvm  # noqa: E402
import tvm_ffi  # noqa: E402
from tvm.script.ir_builder import IRBuilder  # noqa: E402
from tvm.script.ir_builder import tirx as T  # noqa: E402

sys.excepthook = _hook  # TVM installs one that ends all of the program's child processes

__all__ = [
    "IRBuilder",
    "T",
    "build",
    "function",
    "llvm_target",
    "load_ir",
    "load_portable_ir",
    "object_code",
    "tvm",
]


def llvm_target(device: Cpu) -> dict[str, Any]:
    """Return a target whose instructions come from the device's flags, and only its tuning from a name.

    A virtual machine may hide extensions that its model has, and LLVM calls a model that it does not
    know `generic`. Removals go last, since adding an extension also adds those that it builds on.
    """
    present = [extension.llvm_name for extension in device.extensions]
    absent = [extension.llvm_name for extension in EXTENSIONS[MACHINE] if extension.llvm_name not in present]
    return {
        "kind": "llvm",
        "mcpu": device.llvm_name or tvm.target.codegen.llvm_get_system_cpu(),
        "mattr": [f"+{name}" for name in present] + [f"-{name}" for name in (*absent, *UNCONFIRMED[MACHINE])],
    }


def function(name: str, emit: Callable[[], None]) -> Any:
    """The TVM function whose arguments and body `emit` declares."""
    with IRBuilder() as builder, T.prim_func():
        T.func_name(name)
        T.func_attr({"tirx.noalias": True})
        emit()
    return builder.get()


def build(functions: dict[str, Any], target: dict[str, Any]) -> Any:
    """The kernels check no argument, which halves their build time: the runtime has done so."""
    with tvm.transform.PassContext(config={"tirx.disable_assert": True}):
        # The default pipeline miscompiles nested loops (see tests/test_codegen.py).
        return tvm.tirx.build(tvm.IRModule(functions), tvm.target.Target(target), pipeline="tirx")


def object_code(module: Any) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        module.write_to_file(str(path := Path(folder, "module.o")))
        return path.read_bytes()


def load_ir(text: str, *, for_ever: bool = False) -> Any:
    """Compile LLVM IR in this process, with TVM's own LLVM: no C compiler or linker is needed.

    A module takes about 1 MiB, until the last of its functions is let go.
    """
    # Not in a TemporaryDirectory, which Python would delete at exit under a daemon thread that is here.
    with tempfile.NamedTemporaryFile("w", suffix=".ll") as file:
        file.write(text)
        file.flush()
        return tvm_ffi.load_module(file.name, keep_module_alive=for_ever)


def load_portable_ir(text: str) -> Any:
    """As `load_ir`, for IR that names no target. It stays loaded, since threads may wait in its code."""
    empty = tvm.get_global_func("codegen.LLVMModuleCreate")("llvm", "portable")
    return load_ir(empty.inspect_source("ll") + text, for_ever=True)
