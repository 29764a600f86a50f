"""What a processor can do comes from its flags, and not from its name."""

import re
import subprocess
import sys

import numpy as np
import pytest
from support import random_matrix, workload_of

from autosparse.backends.codegen import compiler
from autosparse.backends.codegen.compiler import tvm
from autosparse.backends.cpu import building
from autosparse.backends.cpu.plan import CpuPlan
from autosparse.backends.defaults import with_defaults
from autosparse.hardware import devices as device
from autosparse.hardware.devices import Cpu
from autosparse.hardware.isa import EXTENSIONS, MACHINE, X86_64_V3

on_x86 = pytest.mark.skipif(MACHINE != "x86_64", reason="needs x86")

A = random_matrix(np.random.default_rng(0), 50, 500, 2000)
SKYLAKE = (*X86_64_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")


def host_with(monkeypatch, llvm_name, flags):
    info = {"model name": "Some CPU", "cpu family": "6", "model": "143", "flags": " ".join(("fpu", *flags))}
    monkeypatch.setattr(device, "_cpu_info", lambda: info)
    monkeypatch.setattr(tvm.target.codegen, "llvm_get_system_cpu", lambda: llvm_name)
    return device.host_cpu.__wrapped__()


def assembly_for(host, dtype):
    workload = workload_of(A.astype(dtype), 64, dtype, target=host)
    spec = CpuPlan.of(workload, with_defaults({}, workload)).spec
    return building.kernel_module(spec).inspect_source("asm")


@on_x86
def test_a_processor_that_llvm_does_not_know_keeps_its_vectors(monkeypatch):
    assert re.search(
        r"vfmadd\w+\t.*%zmm", assembly_for(host_with(monkeypatch, "generic", SKYLAKE), "float32")
    )


@on_x86
def test_hidden_extensions_are_not_used_or_found_in_the_cache(monkeypatch):
    full = host_with(monkeypatch, "sapphirerapids", (*SKYLAKE, "avx512_fp16"))
    assert re.search(only_fp16 := "vcvtps2phx|vcvtph2psx", assembly_for(full, "float16"))
    hidden = host_with(monkeypatch, "sapphirerapids", SKYLAKE)
    assert not re.search(only_fp16, assembly_for(hidden, "float16"))


@on_x86
@pytest.mark.parametrize("name", ["generic", "bdver4", "znver5", "arrowlake-s", "diamondrapids"])
@pytest.mark.parametrize("flags", [(), X86_64_V3, SKYLAKE], ids=["sse", "avx2", "avx512"])
def test_llvm_gets_exactly_the_hosts_extensions(name, flags, monkeypatch, capfd):
    host = host_with(monkeypatch, name, flags)
    enabled = tvm.target.codegen.llvm_get_cpu_features(tvm.target.Target(compiler.llvm_target(host)))
    wanted = {extension.llvm_name for extension in EXTENSIONS[MACHINE] if extension.flag in flags}
    known = {extension.llvm_name for extension in EXTENSIONS[MACHINE]}
    assert {x for x in map(str, enabled) if x in known or re.match("avx|egpr|ndd", x)} == wanted
    assert capfd.readouterr().err == ""


def test_llvm_knows_the_arm_extensions():
    names = {extension.llvm_name for extension in EXTENSIONS["aarch64"]}
    target = {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mattr": [f"+{name}" for name in names]}
    assert names <= set(tvm.target.codegen.llvm_get_cpu_features(tvm.target.Target(target)))


@on_x86
def test_flags_leave_the_logs_key_and_facts_alone(monkeypatch):
    plain = host_with(monkeypatch, "generic", SKYLAKE)
    rich = host_with(monkeypatch, "generic", (*SKYLAKE, "avx512_vnni", "avx512_bf16"))
    assert plain.name == "Some CPU (6, 143, avx512)"
    assert plain.facts == rich.facts and list(plain.facts) == ["name", "isa", "l1", "l2", "l3"]
    assert [plain.widest(x) for x in ("int8_dot", "bfloat16_dot", "permute_pair")] == [0, 0, 512]
    assert [rich.widest(x) for x in ("int8_dot", "bfloat16_dot", "permute_pair")] == [512, 512, 512]
    assert Cpu(**rich.facts).widest("permute") == 512  # as the log gives it back


def test_windows_is_refused_at_import():
    code = "import sys; sys.platform = 'win32'; import autosparse"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ImportError: autosparse does not run on Windows" in done.stderr
