"""Callers' arrays on a GPU. The stand-in's memory is the host's, so NumPy and torch can pose as owners."""

import gc
import os
import pickle
import sys
from functools import partial

import cases
import numpy as np
import pytest
import stand_in as stand_ins
import torch
from stand_in import NAME
from stand_in.arrays import STREAM, pose_cupy, pose_torch
from support import assert_product, logged, random_matrix, run_python, workload_of

import autosparse as asp
from autosparse.api.request import KernelRequest
from autosparse.backends.cuda.backend import BACKEND
from autosparse.backends.cuda.call import GpuCall
from autosparse.backends.cuda.launcher import Launcher
from autosparse.dispatch.kernel_cache import KernelCache
from autosparse.hardware import driver
from autosparse.ops import OPERATORS
from autosparse.runtime.values import Values

A = random_matrix(np.random.default_rng(0), 20, 20, 150)
X = np.random.default_rng(1).random((20, 16), np.float32)


@pytest.fixture(params=["torch", "cupy"])
def there(request, stand_in, monkeypatch):
    """Moves an array to the GPU, whose current stream is not the default one."""
    if request.param == "cupy":
        return pose_cupy(monkeypatch.setitem).array
    pose_torch(partial(monkeypatch.setattr, raising=False))
    return torch.tensor


def back(array):
    return array.numpy() if isinstance(array, torch.Tensor) else array.get()


def test_a_function_follows_its_operands_without_a_copy(there, stand_in):
    B, operand = A.asformat(None), there(X)
    assert_product(B @ X, A, X)
    result = B @ operand
    assert type(result) is type(operand)
    assert_product(back(result), A, X)
    before, out = stand_in.uploaded_bytes, there(np.zeros_like(X))
    assert asp.spmm(B, operand, out=out) is out
    assert_product(back(out), A, X)
    assert (stand_in.uploaded_bytes, stand_in.stream) == (before, STREAM)
    launches = stand_in.launches
    assert_product(B @ X, A, X)
    assert stand_in.launches == launches


def test_any_layout_of_the_operand_and_the_output(there):
    kernel = asp.compile("spmm", A, width=16, target="cuda", config={"longest": 8})

    def offset():
        return there(np.append(np.float32(0), X))[1:].reshape(X.shape)

    for view in (offset, lambda: there(np.ascontiguousarray(X.T)).T):
        assert_product(back(kernel(view())), A, X)
        assert_product(back(kernel(there(X), out=view())), A, X)
    assert_product(back(kernel(same := there(X), out=same)), A, X)
    assert_product(kernel(there(X), out=np.empty_like(X)), A, X)
    assert_product(back(kernel(there(X.astype("float16")))), A, X.astype("float16"))


@pytest.mark.parametrize("format", [None, "bsr"])
def test_values_stay_on_the_gpu(there, format):
    scores = asp.sddmm(A.asformat(format), there(X), there(X))
    weights = asp.softmax(scores.asformat(None)).asformat(format)
    assert type(weights.values) is type(there(X))
    expected = A.with_values(cases.softmax(A, cases.sddmm(A, X, X)))
    np.testing.assert_allclose(back(weights @ there(X)), expected.to_scipy() @ X, atol=1e-5)
    np.testing.assert_allclose(weights.T.to_scipy().toarray(), expected.to_scipy().toarray().T, atol=1e-5)


def test_values_that_are_not_aligned(there):
    values = np.random.default_rng(2).random(A.nnz * 16 + 1, np.float32)
    matrix = KernelCache(A.structure.dispatcher, Values.adopting(there(values)[1:].reshape(-1, 16)))
    result = matrix.run(OPERATORS["spmm"].bind(1), (there(X),))
    np.testing.assert_allclose(back(result), cases.gspmm(A, X, values[1:].reshape(-1, 16)), rtol=1e-5)


def test_a_tensor_made_on_the_gpu(there):
    values = there(A.values)
    B = asp.SparseTensor.from_coo(there(np.array(A.coords)), values, shape=A.shape)
    values[...], B.values[...] = 0, 0
    filled, empty = asp.fill_empty_rows(pickle.loads(pickle.dumps(B)).astype("float64"), 9)
    expected = asp.fill_empty_rows(A, 9)
    np.testing.assert_equal([back(filled.values), back(empty)], [expected[0].values, expected[1]])


def test_segments(there):
    indices, ids = np.array([0, 19, 19, 3]), np.int32([0, 0, 2, 2])
    for arguments in ((), (5,)):
        result = asp.segment_mean(there(X), there(indices), there(ids), *arguments)
        np.testing.assert_allclose(back(result), asp.segment_mean(X, indices, ids, *arguments), rtol=1e-6)
    for wrong, cause in (
        ((indices + 1, ids), "indices must"),
        ((indices, ids[::-1].copy()), "must be sorted"),
    ):
        with pytest.raises(asp.InputError, match=cause):
            asp.segment_sum(there(X), *map(there, wrong), 3)


def test_what_a_gpu_cannot_take_is_refused(there):
    for call, cause in [
        (lambda: asp.compile("spmm", A, width=16)(there(X)), "for the CPU"),
        (lambda: asp.spmm(A, there(X), out=there(X[1:])), "out must have shape"),
        (lambda: A @ there(X * 1j), "must be real on a GPU"),
        (
            lambda: asp.softmax(A.with_values(there(A.values)).asformat("bsr")),
            "one of csr, sell, ell for softmax on a GPU",
        ),
        (lambda: asp.compile("spmv", A, target="cuda", threads=2), "threads is for the CPU"),
        (lambda: asp.compile("spmv", A, target="cuda:2"), "no GPU cuda:2"),
    ]:
        with pytest.raises(asp.AutosparseError, match=cause):
            call()


@pytest.mark.usefixtures("stand_in")
def test_tuning_logs_under_the_gpu_that_measured(db):
    kernel = asp.tune("spmm", A, width=16, target="cuda", trials=5)
    assert_product(kernel(X), A, X)
    assert [trial["status"] for trial in logged(db, "trials")] == ["ok"] * 5
    assert [row["device"] for row in logged(db, "workloads")] == [NAME]
    assert asp.compile("spmm", A, width=16, target="cuda").config == kernel.config
    assert asp.best("spmm", A, width=16) is None


def test_cuda_means_the_current_gpu(stand_in, monkeypatch):
    with driver.context(1):  # as CuPy's `Device(1).use()` and torch's `set_device(1)` leave it
        kernel = asp.compile("spmm", A, width=16, target="cuda")
    assert_product(kernel(X), A, X)
    assert stand_in.device == 1
    asp.compile("spmm", A, width=16, target="cuda")(X)
    assert stand_in.device == 0
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    asp.compile("spmm", A, width=16, target="cuda")(X)
    assert stand_in.device == 1


def test_a_prepared_call_neither_allocates_nor_waits(there, stand_in, monkeypatch):
    kernel, operand = asp.compile("spmm", A, width=16, target="cuda", config={"longest": 8}), there(X)
    gc.collect()
    before = stand_in.allocations, stand_in.waits
    kernel(operand)
    monkeypatch.setattr(GpuCall, "_run_converted", None)
    assert_product(back(kernel(operand)), A, X)
    assert_product(back(kernel(operand, out=there(X))), A, X)
    assert (stand_in.allocations, stand_in.waits) == before


def test_a_matrix_that_another_stream_has_read_is_freed_after_a_wait(stand_in, monkeypatch):
    pose_torch(partial(monkeypatch.setattr, raising=False))
    current = [STREAM]
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: current[0])
    for second_stream in (STREAM, STREAM + 16):
        B = A.asformat(None)
        for current[0] in (STREAM, second_stream):
            B @ torch.tensor(X)
        assert stand_in.stream == second_stream
        gc.collect()
        before = stand_in.waits
        del B
        gc.collect()
        assert (stand_in.waits > before) == (second_stream != STREAM)


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize(
    ("op", "width", "dtype", "working"),
    [
        ("spmv", None, "float64", 3),
        ("spmm", 8, "float32", 3),  # of five, one is refused and one is wrong
        ("spmm", 8, "float16", 3),
        ("spmm", 8, "bfloat16", 0),
        ("sddmm", 8, "float32", 1),
        ("softmax", None, "float32", 0),
    ],
)
def test_the_baseline_is_each_algorithm_of_cusparse_that_is_right(op, width, dtype, working):
    workload = KernelRequest.of(
        op, A, width=width, dtype=dtype, format=None, params={}, target="cuda"
    ).workload
    bench = BACKEND.bench(workload, 0)
    assert len(bench.peers()) == working
    assert ("cusparse" in bench.baselines()) == bool(working)


@pytest.mark.usefixtures("stand_in")
def test_timed_calls_share_no_memory(monkeypatch):
    bench = BACKEND.bench(workload := workload_of(A, 16, target="cuda"), 0)
    call, seen = bench.verified(BACKEND.default(workload)), []

    def note(launcher, stream, arguments):
        seen.extend(word for word in (*launcher._words[: -len(arguments)], *arguments) if word > 1 << 20)

    monkeypatch.setattr(Launcher, "__call__", note)
    for _ in range(8):
        call()
    assert len(set(seen)) == len(seen) >= 8 * 5


@pytest.mark.usefixtures("stand_in")
def test_a_new_kernel_builds_where_tvm_finds_a_driver(tmp_path, monkeypatch):
    """With a driver and the CUDA runtime in reach as it is imported, TVM would compile the source itself."""
    monkeypatch.setenv("AUTOSPARSE_CACHE", str(tmp_path))
    monkeypatch.setenv("LD_LIBRARY_PATH", stand_ins.with_cuda_runtime(tmp_path))
    run_python("""
        import numpy as np, tvm, tvm_ffi
        assert tvm_ffi.get_global_func("device_api.cuda", allow_missing=True)
        import autosparse as asp
        assert asp.compile("spmv", [[2.0]], target="cuda")(np.ones(1)).tolist() == [2]
    """)


@pytest.mark.usefixtures("stand_in")
def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    for call in (
        lambda: asp.compile("spmm", A, width=77, target="cuda")(np.ones((20, 77), "f4")),
        lambda: asp.tune("spmv", A, target="cuda"),
    ):
        with pytest.raises(asp.InputError, match=r"needs cuda-bindings and NVRTC.*\[cuda\]"):
            call()


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="this machine has a GPU")  # noqa: PTH110
def test_a_missing_gpu_is_named():
    done = run_python("""
        import autosparse as asp
        try:
            asp.compile("spmv", [[1.0]], target="cuda")
        except asp.InputError as error:
            print(error)
    """)
    assert "GPU" in done.stdout and "--bundle" in done.stdout
