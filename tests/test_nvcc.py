"""Every family of kernels, through NVIDIA's own compiler. Nothing here runs one."""

import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from support import random_matrix

import autosparse as asp
from autosparse.api.request import KernelRequest
from autosparse.backends.cuda import nvcc
from autosparse.backends.cuda.modules import source_of
from autosparse.backends.cuda.plan import CudaPlan, PassSpec
from autosparse.backends.defaults import with_defaults
from autosparse.bundle.writer import sources_for
from autosparse.hardware.devices import Gpu
from autosparse.ops.offsets import find_offsets

pytestmark = pytest.mark.skipif(
    not shutil.which("nvcc") and not os.environ.get("AUTOSPARSE_TESTS_NEED_ALL"), reason="needs nvcc"
)

A = random_matrix(np.random.default_rng(0), 60, 50, 2000)

FAMILIES = [
    ("spmv", {"dtype": "float64"}, {"format": "sell", "partitions": 2, "longest": 16}),
    ("spmm", {"width": 128}, {}),
    ("spmm", {"width": 32, "dtype": "float16"}, {"format": "bsr", "split": "entries"}),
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


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_every_family_compiles(arch, tmp_path):
    """As one file, since nvcc is slow to start. The host code is alike in all: the next test builds it."""
    specs = [PassSpec(find_offsets, ("size",) * 3 + ("int64", "int64", "int32", "int32"), arch)]
    for family in FAMILIES:
        workload, config = prepared(*family, arch)
        specs += sources_for(workload, [config])
    assert {op for op, *_ in FAMILIES} >= set(asp.ops.OPERATORS) - {"segment_sum", "segment_mean"}
    files = [source_of(spec).partition("#include <tvm/ffi")[0].partition('extern "C"') for spec in specs]
    headers = max((header for header, _, _ in files), key=len)  # those with half precision
    kernels = (start + rest.replace("task_kernel", f"kernel{n}") for n, (_, start, rest) in enumerate(files))
    (file := tmp_path / "all.cu").write_text("\n".join(["#include <math_constants.h>", headers, *kernels]))
    subprocess.run(["nvcc", f"-arch={arch}", "-w", "-cubin", file, "-o", tmp_path / "all.cubin"], check=True)


def test_a_whole_file_builds_and_loads():
    nvcc._runtime_paths.cache_clear()  # they may be the stand-in's
    spec = CudaPlan.of(*prepared("attention", {"width": 64, "dtype": "float16"}, {}, "sm_90")).spec
    assert callable(nvcc.load(nvcc.build(source_of(spec), "sm_90")))


@pytest.mark.parametrize("op", ["spmm", "sddmm", "attention"])
def test_default_kernels_load_128_bits_and_keep_to_registers(op, tmp_path):
    source = source_of(CudaPlan.of(*prepared(op, {"width": 128}, {}, "sm_90")).spec)
    (file := tmp_path / "k.cu").write_text(source.partition("#include <tvm/ffi")[0])
    subprocess.run(["nvcc", "-arch=sm_90", "-ptx", file, "-o", tmp_path / "k.ptx"], check=True)
    ptx = (tmp_path / "k.ptx").read_text()
    assert re.search(r"ld\.global\.nc\.v4\.[fbu]32", ptx)
    assert ".local" not in ptx
