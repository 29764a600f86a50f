"""The CUDA source for a spec, which joins an operator to a format under a schedule."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import cast

from autosparse.backends.codegen import compiler
from autosparse.backends.cuda.codegen import passes, per_entry, reduction, scatter, softmax
from autosparse.backends.cuda.codegen.builder import CudaBuilder
from autosparse.backends.cuda.codegen.threads import Launches
from autosparse.backends.cuda.nvrtc import UNFUSED
from autosparse.backends.cuda.plan import CudaSpec, PassSpec, SourceSpec
from autosparse.ops.formulas import Formula

_GENERATORS: dict[str, Callable[[CudaBuilder], None]] = {
    "reduction": reduction.emit,
    "per_entry": per_entry.emit,
    "softmax": softmax.emit,
    "scatter": scatter.emit,
}
_PRELUDE = Path(__file__).with_name("prelude.cuh")
_NO_BUILD = "TVM_COMPILE_FORCE_FALLBACK"  # where it finds a driver, TVM would compile the source itself


def generate(spec: SourceSpec) -> str:
    """Return a .cu file that needs no header. Launch n, over a grid, is its function `over_{grid}_{n}`."""
    grids: list[str] = []

    def emit() -> None:
        launches = Launches()
        if isinstance(spec, PassSpec):
            passes.emit(spec, launches)
        else:
            kernel = cast(CudaSpec, spec)
            _GENERATORS[kernel.formula.kind](CudaBuilder(kernel, launches))
        grids.extend(launches.grids)

    def launch_name(match: re.Match[str]) -> str:
        number = int(match[1] or 0)
        return f"over_{grids[number]}_{number}"

    source = _device_source(compiler.function("task", emit), spec.arch)
    functions = source[source.index('extern "C"') :]  # TVM's own preamble needs the CUDA Toolkit's headers
    functions = re.sub(r"\btask_kernel(?:_(\d+))?\b", launch_name, functions)
    if isinstance(spec, CudaSpec) and spec.resident_blocks:
        functions = re.sub(r"(__launch_bounds__\(\d+)", rf"\1, {spec.resident_blocks}", functions)
    rounding = UNFUSED if isinstance(spec, CudaSpec) and _must_round_alike(spec.formula) else ""
    return f"// Kernel {spec.digest}\n{rounding}{_PRELUDE.read_text()}\n{functions}"


def _must_round_alike(formula: Formula) -> bool:
    """Return whether the formula may pick a row's message, or look for the one that was picked.

    The gradient of a maximum goes to the entries whose message, computed again, equals it. NVRTC would fuse
    one product of `a * b + c * d` with the sum in one kernel, and the other product in the next.
    """
    functions = {part.function for term in formula.terms.values() for part in term.parts()}
    return not formula.adds or "equal" in functions


def _device_source(function: object, arch: str) -> str:
    tvm = compiler.tvm
    target = tvm.target.Target({"kind": "cuda", "arch": arch, "host": "cuda_host"})
    os.environ[_NO_BUILD] = "1"
    try:
        # TVM would move what two launches have in common to its host code, which is not used.
        with tvm.transform.PassContext(
            config={"tirx.disable_assert": True}, disabled_pass=["tirx.CommonSubexprElim"]
        ):
            module = tvm.tirx.build(tvm.IRModule({"task": function}), target, pipeline="tirx")
    finally:
        del os.environ[_NO_BUILD]
    [device_module] = module.imports
    return device_module.inspect_source("cuda")
