"""Every family of kernels, through NVIDIA's own compiler. Nothing here runs one."""

import re
import subprocess
import sys

import numpy as np
import pytest
from cuda.bindings import nvrtc
from support import random_matrix

import autosparse as asp
from autosparse.api.request import KernelRequest
from autosparse.backends.cuda.modules import source_of
from autosparse.backends.cuda.nvrtc import compile_cubin, options_for
from autosparse.backends.cuda.plan import CudaPlan, PassSpec
from autosparse.backends.defaults import with_defaults
from autosparse.bundle.writer import Bundle, sources_for
from autosparse.hardware.devices import Gpu
from autosparse.ops.backward import KernelStep, backward_of
from autosparse.ops.derived import operator_for
from autosparse.ops.formulas import Softmax
from autosparse.ops.offsets import find_offsets
from autosparse.ops.terms import VALUE, at_column, at_row
from autosparse.schedule.signature import Signature, precision_for
from autosparse.schedule.workload import Workload

A = random_matrix(np.random.default_rng(0), 60, 50, 2000)

FAMILIES = [
    ("spmv", {"dtype": "float64"}, {"format": "sell", "partitions": 2, "longest": 16}),
    ("spmm", {"width": 128}, {}),
    ("spmm", {"width": 32, "dtype": "float16"}, {"format": "bsr", "longest": 4}),
    ("spmm", {"width": 6, "dtype": "int64"}, {"format": "ell", "entry_lanes": 2}),
    ("gspmm", {"reduce": "max", "message": lambda x, e: np.tanh(x) ** 1.5 + np.log(abs(e)) / 3}, {}),
    ("linear", {"width": 9, "bias": True, "relu": True, "dtype": "bfloat16"}, {}),
    ("spmm", {"width": 16}, {"format": "dia"}),
    ("sddmm", {"width": 64}, {}),
    ("gsddmm", {"width": 8, "dtype": "bfloat16"}, {"format": "bsr"}),
    ("softmax", {"heads": 4, "dtype": "float64"}, {"longest": 16}),
    ("attention", {"width": (4, 16)}, {"longest": 16}),
    ("add", {}, {}),
    ("segment_sqrt_n", {"width": 16}, {}),
    ("transpose", {}, {}),
    ("reshape", {}, {}),
    ("fill_empty_rows", {}, {}),
]


def prepared(op, arguments, choices, arch):
    params = dict(arguments)
    common = {name: params.pop(name, None) for name in ("width", "dtype", "format")}
    matrix = A.with_values(None) if common["dtype"] == "int64" else A
    workload = KernelRequest.of(op, matrix, params=params, target=Gpu.any_of(arch), **common).workload
    return workload, with_defaults(choices, workload)


def ptx_of(workload, config):
    source = source_of(CudaPlan.of(workload, config).spec)
    options = options_for(source, "compute_90")
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    nvrtc.nvrtcCompileProgram(program, len(options), options)
    nvrtc.nvrtcGetPTX(program, ptx := bytearray(nvrtc.nvrtcGetPTXSize(program)[1]))
    return ptx


def build_only(folder):
    return subprocess.run([sys.executable, folder, "--build-only"], capture_output=True, text=True)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_a_bundle_of_every_family_compiles_without_a_gpu(arch, tmp_path):
    assert {op for op, *_ in FAMILIES} >= set(asp.ops.OPERATORS) - {
        "segment_sum",
        "segment_mean",
        "spgemm",
        "solve_triangular",
    }
    bundle = Bundle(tmp_path / "bundle", arch)
    bundle.add_source(PassSpec(find_offsets, ("size",) * 3 + ("int64", "int64", "int32", "int32"), arch))
    for family in FAMILIES:
        workload, config = prepared(*family, arch)
        for spec in sources_for(workload, [config]):
            bundle.add_source(spec)
    count, done = len(list(bundle.folder.glob("kernels/*.cu"))), build_only(bundle.folder)
    assert (done.returncode, done.stdout) == (0, f"{count} of {count} kernels compiled for {arch}.\n")


def test_a_source_that_does_not_compile_is_named(tmp_path):
    bundle = Bundle(tmp_path / "bundle", "sm_90")
    (bundle.folder / "kernels" / "bad.cu").write_text("__global__ void f() { undeclared = 1; }")
    done = build_only(bundle.folder)
    assert done.returncode == 1
    assert re.search(r"bad.cu: FAILED: .*undeclared", done.stdout)


@pytest.mark.parametrize("op", ["spmm", "sddmm", "attention"])
def test_default_kernels_load_128_bits_and_keep_to_registers(op):
    ptx = ptx_of(*prepared(op, {"width": 128}, {}, "sm_90"))
    assert re.search(rb"ld\.global\.nc\.v(4\.[fbu]32|2\.[bu]64)", ptx)
    assert b".local" not in ptx
    assert b"fma.rn.f32" in ptx


def test_a_maximum_and_its_gradient_round_their_messages_alike():
    """PTX's `mul` and `add` may still be fused later, unless they name their rounding."""
    op = asp.ops.OPERATORS["gspmm"].bind(1, message=lambda x, e: x * e + x * x, reduce="max")
    steps = [step for step in backward_of(op).steps.values() if isinstance(step, KernelStep)]
    assert steps
    for each in (op, *(operator_for(step.formula)[0] for step in steps)):
        features = {operand.name: (4,) for operand in each.operands}
        signature = Signature.of(each, features, (), precision_for(np.dtype("float32")))
        workload = Workload.of(signature, A.pattern, Gpu.any_of("sm_90"))
        ptx = ptx_of(workload, with_defaults({}, workload))
        assert b"mul.rn.f32" in ptx
        assert not re.search(rb"fma\.rn\.f32|(mul|add)\.f32", ptx)


def test_the_largest_block_fits_its_shared_memory():
    op, _ = operator_for(Softmax(VALUE * (at_row("Q") * at_column("K")).sum()))
    features = {operand.name: (64,) for operand in op.operands}
    signature = Signature.of(op, features, (), precision_for(np.dtype("float32")))
    workload = Workload.of(signature, A.pattern, Gpu.any_of("sm_90"))
    choices = {"feature_lanes": 2, "entry_lanes": 1, "stage": True, "longest": 8, "warps": 16}
    assert compile_cubin(source_of(CudaPlan.of(workload, with_defaults(choices, workload)).spec), "sm_90")
