"""Relax libraries in processes and on processors other than those that built them."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from support import run_python

import autosparse as asp
from autosparse.backends.codegen.compiler import tvm
from autosparse.hardware import devices as device
from autosparse.hardware.isa import EXTENSIONS, MACHINE
from autosparse.relax import Sparse, emit, link
from autosparse.relax.launcher import launcher_source
from autosparse.relax.linking import relax
from autosparse.runtime.pool import pool_source

A = asp.load("gen:fem:side=8")


def product(target="cpu", threads=None):
    builder, X = relax.BlockBuilder(), relax.Var("X", relax.TensorType((A.shape[1], 64), "float32"))
    with builder.function("main", [X]):
        builder.emit_func_output(emit(builder, "spmm", Sparse.constant(A), X, target=target, threads=threads))
    return tvm.compile(link(builder.get()), "llvm")


def test_a_processor_that_lacks_the_kernels_instructions(tmp_path, monkeypatch):
    """The library is built as if on a processor with every extension, which none has."""
    host, flags = device.host_cpu(), tuple(extension.flag for extension in EXTENSIONS[MACHINE])
    monkeypatch.setattr(device, "host_cpu", lambda: replace(host, flags=flags))
    product().export_library(tmp_path / "model.so")
    machine = relax.VirtualMachine(tvm.runtime.load_module(str(tmp_path / "model.so")), tvm.cpu())
    missing = ", ".join(flag for flag in flags if flag not in host.flags)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"this processor lacks {missing}, which"):
            machine["main"](tvm.runtime.tensor(np.ones((A.shape[1], 64), "float32")))


def test_libraries_share_their_threads(tmp_path):
    product(threads=2).export_library(tmp_path / "0.so")
    for n in range(1, 6):
        shutil.copy(tmp_path / "0.so", tmp_path / f"{n}.so")
    code = """
        import os, sys, numpy as np, tvm
        from tvm import relax

        def threads_after(n):
            machine = relax.VirtualMachine(tvm.runtime.load_module(f"{sys.argv[1]}/{n}.so"), tvm.cpu())
            total = machine["main"](tvm.runtime.tensor(np.ones((1536, 64), "float32"))).numpy().sum()
            return total, len(os.listdir("/proc/self/task"))

        assert len(seen := {threads_after(n) for n in range(6)}) == 1, seen
    """
    run_python(code, str(tmp_path))


def test_the_check_compiles_for_arm(tmp_path):
    empty = tvm.get_global_func("codegen.LLVMModuleCreate")(
        '{"kind": "llvm", "mtriple": "aarch64-linux-gnu"}', "arm"
    )
    source = pool_source() + launcher_source(EXTENSIONS["aarch64"], "aarch64")
    (tmp_path / "arm.ll").write_text(empty.inspect_source("ll") + source)
    assert re.search(
        r"bl\tgetauxval", tvm.runtime.load_module(str(tmp_path / "arm.ll")).inspect_source("asm")
    )
