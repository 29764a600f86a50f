import re
import stat
from dataclasses import replace

import numpy as np
import pytest
from cases import CASES
from support import assert_product, random_matrix, workload_of

import autosparse as asp
from autosparse.api.request import KernelRequest
from autosparse.backends.codegen import compiler
from autosparse.backends.codegen.cache import cached
from autosparse.backends.codegen.compiler import IRBuilder, T
from autosparse.backends.cpu.codegen.kernel import generate
from autosparse.backends.cpu.modules import load_code
from autosparse.backends.cpu.plan import CpuPlan
from autosparse.backends.defaults import with_defaults
from autosparse.formats import FORMATS
from autosparse.hardware.devices import device_for

A = random_matrix(np.random.default_rng(0), 50, 500, 2000)

TARGETS = {
    "avx512": ({"mtriple": "x86_64-linux-gnu", "mcpu": "x86-64-v4"}, r"vfmadd\w+\t.*%zmm"),
    "avx2": ({"mtriple": "x86_64-linux-gnu", "mcpu": "x86-64-v3"}, r"vfmadd\w+\t.*%ymm"),
    "neon": ({"mtriple": "aarch64-linux-gnu", "mcpu": "neoverse-n1"}, r"fmla\tv\d+\.4s"),
}


def built_for(isa, width, **choices):
    workload = workload_of(A, width)
    workload = replace(workload, device=replace(workload.device, isa=isa))
    spec = CpuPlan.of(workload, with_defaults(choices, workload)).spec
    return compiler.build(generate(spec), {"kind": "llvm", **TARGETS[isa][0]})


@pytest.mark.parametrize("isa", TARGETS)
@pytest.mark.parametrize("format", FORMATS)
def test_kernels_are_vectorised_and_never_allocate(isa, format):
    module = built_for(isa, 64, format=format, slice_height=2, pack=True)
    assert re.search(TARGETS[isa][1], module.inspect_source("asm"))
    assert "AllocWorkspace" not in module.inspect_source("ll")


@pytest.mark.parametrize("case", {case.op: case for case in CASES}.values(), ids=str)
def test_no_operator_allocates(case):
    params = case.declared() | case.params
    width = params.pop("width", None)
    workload = KernelRequest.of(case.op, A, width=width, dtype=None, format=None, params=params).workload
    spec = CpuPlan.of(workload, with_defaults({"format": "bsr"}, workload)).spec
    assert "AllocWorkspace" not in compiler.build(generate(spec), {"kind": "llvm"}).inspect_source("ll")


@pytest.mark.parametrize("isa", TARGETS)
def test_spmv_is_vectorised(isa):
    assert re.search(
        TARGETS[isa][1], built_for(isa, None, format="sell", slice_height=16).inspect_source("asm")
    )


def test_knobs_reach_the_machine_code():
    plain = built_for("avx2", 32, unroll=1).inspect_source("asm")
    tuned = built_for("avx2", 32, unroll=1, stream=True, prefetch=8).inspect_source("asm")
    assert plain.count("vfmadd") == 4  # LLVM has not unrolled it
    assert all(word in tuned and word not in plain for word in ("vmovnt", "prefetcht0"))


@pytest.mark.skipif(device_for("cpu").isa not in ("avx2", "avx512"), reason="needs AVX2")
def test_the_generic_avx2_target():
    X = np.random.default_rng(1).random((500, 100), np.float32)
    assert_product(asp.compile("spmm", A, width=100, target="x86-64-v3")(X), A, X)


def test_nested_loops_that_start_above_zero():
    """TVM's default pipeline gets this wrong, which is why `compiler.build` names another."""
    with IRBuilder() as builder, T.prim_func():
        T.func_name("fill")
        bounds, out = (T.arg(name, T.buffer((8,), "int32", align=4)) for name in ("bounds", "out"))
        with T.serial(bounds[0], bounds[1]) as i, T.serial(bounds[i], bounds[i + 1]) as j:
            T.buffer_store(out, i, [j])
    fill = compiler.build({"fill": builder.get()}, {"kind": "llvm"})["fill"]
    fill(np.array([2, 4, 1, 3, 6, 0, 0, 0], np.int32), result := np.zeros(8, np.int32))
    assert result.tolist() == [0, 2, 2, 3, 3, 3, 0, 0]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOSPARSE_CACHE", str(tmp_path))
    return tmp_path / "kernels"


def test_the_cache_is_private_and_spares_the_build(cache, monkeypatch):
    load_code.cache_clear()
    asp.compile("spmv", A)
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in cache.iterdir()} == {0o600}
    load_code.cache_clear()
    monkeypatch.setattr("autosparse.runtime.service.run", lambda *_: pytest.fail("it was not cached"))
    assert_product(asp.compile("spmv", A)(np.ones(500, np.float32)), A, np.ones(500))


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b"\xff" + b])
def test_a_damaged_kernel_is_rebuilt(cache, damage):
    cached("key", lambda: b"first" * 99)
    [file] = cache.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    with pytest.warns(UserWarning, match="damaged"):
        assert cached("key", lambda: b"second") == b"second" == cached("key", lambda: b"third")


def test_a_cache_that_others_can_write_is_not_used(cache):
    cached("key", lambda: b"planted")
    cache.chmod(0o777)
    with pytest.warns(UserWarning, match="other users"):
        assert cached("key", lambda: b"fresh") == b"fresh"


def test_the_cache_is_bounded(cache, monkeypatch):
    monkeypatch.setattr("autosparse.backends.codegen.cache._MAX_FILES", 8)
    for n in range(30):
        cached(str(n), lambda: b"text")
    assert 0 < len(list(cache.iterdir())) <= 8
