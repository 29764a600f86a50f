"""Callers' arrays on a GPU. The stand-in's memory is the host's, so NumPy and torch can pose as owners."""

import contextlib
import ctypes
import os
import pickle
import sys
from types import SimpleNamespace

import cases
import numpy as np
import pytest
import torch
from stand_in import NAME
from support import assert_product, logged, random_matrix, run_python

import autosparse as asp
from autosparse.backends.cuda import nvcc
from autosparse.dispatch.kernel_cache import KernelCache
from autosparse.ops import OPERATORS
from autosparse.runtime.values import Values

A = random_matrix(np.random.default_rng(0), 20, 20, 150)
X = np.random.default_rng(1).random((20, 16), np.float32)
STREAM = 0x5EED0


class FakeDevice(contextlib.nullcontext):
    id, __hash__ = 0, None


class FakeCupyArray(np.ndarray):
    device = FakeDevice()
    data = property(lambda self: SimpleNamespace(ptr=self.ctypes.data))

    def get(self):
        return np.array(self)


class FakeCudaTensor(torch.Tensor):
    is_cuda, is_cpu = True, False

    def get_device(self):
        return 0

    def cpu(self):
        return self.as_subclass(torch.Tensor).clone()


@pytest.fixture(params=["torch", "cupy"])
def there(request, stand_in, monkeypatch):
    """Moves an array to the GPU, whose current stream is not the default one."""
    if request.param == "torch":
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=STREAM))
        return lambda array: torch.tensor(array).as_subclass(FakeCudaTensor)
    cupy = SimpleNamespace(
        ndarray=FakeCupyArray,
        empty=FakeCupyArray,
        array=lambda array, order="C": np.array(array, order=order).view(FakeCupyArray),
        cuda=SimpleNamespace(get_current_stream=lambda: SimpleNamespace(ptr=STREAM)),
    )
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    return cupy.array


def back(array):
    return array.get() if isinstance(array, FakeCupyArray) else array.cpu().numpy()


def count(driver, name):
    return ctypes.c_long.in_dll(driver, f"stand_in_{name}").value


def test_a_function_follows_its_operands_without_a_copy(there, stand_in):
    B, operand = A.asformat(None), there(X)
    assert_product(B @ X, A, X)
    result = B @ operand
    assert type(result) is type(operand)
    assert_product(back(result), A, X)
    before, out = count(stand_in, "uploaded_bytes"), there(np.zeros_like(X))
    assert asp.spmm(B, operand, out=out) is out
    assert_product(back(out), A, X)
    assert (count(stand_in, "uploaded_bytes"), count(stand_in, "stream")) == (before, STREAM)
    launches = count(stand_in, "launches")
    assert_product(B @ X, A, X)
    assert count(stand_in, "launches") == launches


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
        (lambda: asp.compile("spmv", A, target="cuda:1"), "no GPU cuda:1"),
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


@pytest.mark.usefixtures("stand_in")
def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    for call in (
        nvcc.find,
        lambda: asp.compile("spmv", A, target="cuda"),
        lambda: asp.tune("spmv", A, target="cuda"),
    ):
        with pytest.raises(asp.InputError, match=r"needs nvcc.*CUDA Toolkit"):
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
