"""Kernels and operator functions, with operands as callers have them."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from support import assert_product, random_matrix

import autosparse as asp
from autosparse.dtypes import numpy_dtype
from autosparse.runtime.arrays import aligned_empty

A = random_matrix(np.random.default_rng(0), 40, 40, 2000)
X = np.random.default_rng(1).random((40, 16), np.float32)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def at_offset(array, offset):
    memory = aligned_empty((array.nbytes + offset,), np.dtype(np.uint8))
    view = np.ndarray(array.shape, array.dtype, memory, offset)
    view[...] = array
    return view


VIEWS = {
    "fortran": np.asfortranarray,
    "sliced": lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "offset": lambda a: at_offset(a, 4),
    "unaligned": lambda a: at_offset(a, 1),
    "torch offset": lambda a: torch.from_numpy(at_offset(a, 4)),
    "torch": lambda a: torch.from_numpy(a.T.copy()).T,
}


@pytest.mark.parametrize(
    "view", [*VIEWS.values(), read_only, lambda a: a.astype(">f4"), lambda a: read_only(at_offset(a, 16))]
)
def test_any_layout_of_the_operand(view):
    operand = view(X)
    np.testing.assert_array_equal(A @ operand, A @ at_offset(X, 0))
    np.testing.assert_array_equal(operand, X)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("stream", [False, True])
def test_any_layout_of_the_output(view, stream):
    out = view(np.full_like(X, 7))
    assert asp.compile("spmm", A, width=16, config={"stream": stream})(X, out=out) is out
    assert_product(out, A, X)


def test_the_output_may_overlap_the_input():
    memory = np.concatenate([X, X])
    kernel = asp.compile("spmm", A, width=16)
    assert_product(kernel(memory[:40], out=memory[10:50]), A, X)
    same = torch.from_numpy(X.copy())
    assert_product(kernel(same, out=same), A, X)


@pytest.mark.parametrize("format", ["csr", "ell"])
@pytest.mark.parametrize("nnz", [0, 2000])
def test_torch_operand_and_output(format, nnz):
    B = random_matrix(np.random.default_rng(0), 40, 40, nnz)
    B = B.with_values(abs(B.values))
    operand, out = torch.tensor(X), torch.full(X.shape, 7.0)
    operand[0] = torch.inf
    kernel = asp.compile("spmm", B, width=16, format=format)
    assert kernel(operand, out=out) is out
    assert_product(out, B, operand)
    assert out._version > 0
    for wrong in (out[:-1], out.double(), out.to_sparse(), out.clone().requires_grad_()):
        with pytest.raises(asp.AutosparseError, match="out"):
            kernel(operand, out=wrong)


def test_torch_in_torch_out():
    tensor = torch.from_numpy(X)
    results = (A @ tensor, asp.spmv(A, tensor[:, 0]), tensor.T @ A)
    assert all(isinstance(result, torch.Tensor) for result in results)
    assert_product(results[0], A, X)
    assert_product(results[1], A, X[:, 0])
    assert_product(results[2].T, A.T, X)


def test_a_tensor_is_read_as_torch_shows_it_and_left_resizable():
    tensor = torch.tensor(X)
    assert_product(A @ tensor, A, X)
    tensor.resize_(400, 16)
    assert_product(A @ torch.tensor(X * 1j).conj().imag, A, -X)
    with pytest.raises(asp.InputTypeError):
        A @ torch.ones(X.shape, device="meta")
    with pytest.raises(asp.InputTypeError):
        torch.vmap(A.__matmul__)(torch.ones(3, 40))


def test_a_gradient_is_never_dropped_in_silence():
    tensor = torch.from_numpy(X).requires_grad_()
    assert (A @ tensor).requires_grad
    with torch.no_grad():
        assert_product(A @ tensor, A, X)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(asp.InputError, match="gradient"):
        A @ torch.autograd.forward_ad.make_dual(torch.from_numpy(X), torch.ones(X.shape))


def test_autograd_notices_an_overwritten_output():
    saved = torch.ones(X.shape)
    loss = (torch.ones(X.shape, requires_grad=True) * saved).sum()
    asp.spmm(A, X, out=saved)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize(
    ("matrix", "dense", "result"),
    [
        ("float32", "float64", "float64"),
        ("float64", "float32", "float64"),
        (None, "float64", "float64"),
        (None, "float16", "float16"),
        ("float16", "float16", "float16"),
        ("bool", "float32", "float32"),
        ("int64", "float32", "float64"),
        ("int8", "int16", "int16"),
        ("bfloat16", "bfloat16", "bfloat16"),
        ("bfloat16", "float16", "float32"),
        ("float32", "complex64", "complex64"),
    ],
)
def test_dtypes(matrix, dense, result):
    row = asp.SparseTensor.from_coo(
        ([0] * 4096, range(4096)), matrix and np.ones(4096, numpy_dtype(matrix)), shape=(1, 4096)
    )
    total = row @ np.ones(4096, numpy_dtype(dense))
    assert (total.dtype, total.tolist()) == (numpy_dtype(result), [4096])


def test_width_zero():
    assert (A @ X[:, :0]).shape == (40, 0)


def test_each_matrix_gets_its_own_result():
    matrix = sp.csr_array(np.eye(3))
    assert asp.spmv(matrix, np.arange(3.0)).tolist() == [0, 1, 2]
    matrix.indices[:], matrix.data[:] = [2, 1, 0], 2
    assert asp.spmv(matrix, np.arange(3.0)).tolist() == [4, 2, 0]


@pytest.mark.parametrize("format", [None, "bsr"])
def test_new_values_reuse_the_packing(format, monkeypatch):
    first = A.asformat(format)
    assert_product(first @ X, A, X)
    monkeypatch.setattr("autosparse.backends.cpu.backend.pack_pattern", None)
    second = first.with_values(np.arange(A.nnz, dtype=np.float32))
    assert_product(second @ X, second, X)
    assert_product(first @ X, A, X)


@pytest.mark.parametrize("threads", [1, 3, 8])  # each of which makes its own copy, or all of which share one
@pytest.mark.parametrize("choices", [{"chunks": 3}, {"format": "sell", "split": "entries"}], ids=str)
def test_operands_off_the_cache_lines(threads, choices):
    rng = np.random.default_rng(0)
    B = random_matrix(rng, 300, 50, 3000)
    kernel = asp.compile("spmm", B, width=16, config=choices | {"threads": threads}, threads=threads)
    memory = np.empty(50 * 16 + 16, np.float32)
    for start in range(16):
        memory[:] = rng.uniform(-1, 1, len(memory))
        operand = memory[start : start + 50 * 16].reshape(50, 16)
        assert_product(kernel(operand), B, operand)
        assert_product(kernel(torch.from_numpy(operand)), B, operand)


def test_a_pin_decides_the_format():
    config = asp.compile("spmm", A.asformat("bsr", block=(5, 3)), width=16).config
    assert (config.format, config["block_rows"], config["block_cols"]) == ("bsr", 5, 3)
    assert asp.compile("spmv", A, format="padded").config.format in ("ell", "sell")
    assert asp.compile("spmv", A.asformat("ell"), config="default").config.format == "csr"


def test_a_format_that_would_blow_up_is_refused_before_packing(monkeypatch):
    n = 100_000
    arrow = asp.SparseTensor.from_coo((np.zeros(n, int), np.arange(n)), shape=(n, n))
    assert asp.compile("spmv", arrow, format="padded").config.format == "sell"
    monkeypatch.setattr("autosparse.backends.cpu.backend.pack_pattern", None)
    for arguments in ({"format": "ell"}, {"config": {"format": "ell"}}):
        with pytest.raises(asp.InputError, match="MiB of memory"):
            asp.compile("spmv", arrow, **arguments)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda k: k(X[:-1]), r"X must have shape \(40, ...\).*got \(39, 16\)"),
        (lambda k: k(X[:, 1:]), r"X must have features of shape \(16,\).*got \(15,\)"),
        (lambda k: k(X, X), "spmm takes X; got 2"),
        (lambda k: k(X.astype("float64")), "must be float32"),
        (lambda k: k(X, out=X[:-1].copy()), "out must have shape"),
        (lambda k: k(X, out=X.astype("float64")), "out must be float32"),
        (lambda k: k(X, out=read_only(X)), "read-only"),
        (lambda k: k(X, out=X.tolist()), "out must be a NumPy array"),
        (lambda k: k(sp.csr_array(X)), "dense"),
        (lambda k: k(np.ma.masked_less(X, 0.5)), "plain"),
        (lambda k: k(torch.ones(X.shape, dtype=torch.float8_e5m2)), "float8"),
        (lambda k: asp.gspmm(A, X.astype(complex), reduce="max"), "for gspmm, got complex128"),
        (lambda k: asp.gspmm(A, X, reduce="median"), "reduce must be.*got 'median'"),
        (lambda k: asp.gspmm(A, X, np.ones((A.nnz, 3))), r"X with \(16,\) and E with \(3,\)"),
        (lambda k: asp.gspmm(A, X, X), r"E must have shape \(2000, ...\).*got \(40, 16\)"),
        (lambda k: asp.sddmm(A, X, X[:, :3]), r"U with \(16,\) and V with \(3,\)"),
        (lambda k: asp.attention(A, X, X, X, scale="1"), "scale must be a number"),
        (lambda k: asp.linear(X.T, A, X), r"bias must have shape \(40,\).*got \(40, 16\)"),
        (lambda k: X @ A, r"left operand of @ must have shape \(..., 40\), got \(40, 16\)"),
        (lambda k: X + A, r"other operand of \+ must broadcast.*got \(40, 16\)"),
        (lambda k: A + A, r"one operand of \+ must be dense"),
        (lambda k: X.T[:, 1:].astype(complex) @ A, r"the left operand of @ must have shape \(\.\.\., "),
        (lambda k: asp.compile("softmax", A, heads=(None,)), r"features, \(\); got"),
        (lambda k: asp.reshape(A, (2, 20, 40)) @ X, r"A must have two axes.*got shape \(2, 20, 40\)"),
        (lambda k: asp.spmv(A, X), "shape"),
        (lambda k: asp.compile("spmm", A, width=-1), "width must be a size"),
        (lambda k: asp.compile("spmv", A, width=4), "no width"),
        (lambda k: asp.compile("gemm", A), "unknown operator"),
        (lambda k: asp.compile("spmv", A, target="tpu"), "unknown target"),
        (lambda k: asp.compile("spmv", A, threads=0), "threads"),
        (lambda k: asp.compile("spmv", A, reduce="max"), "no parameter 'reduce'"),
        (lambda k: asp.compile("spmv", A.astype(complex), dtype="float64"), "complex"),
        (lambda k: asp.compile("spmv", A, config={"unroll": 3}), "unroll must be"),
        (lambda k: asp.compile("spmv", A, config={"speed": 3}), "unknown knob"),
        (lambda k: asp.compile("spmv", A, format="ell", config={"format": "bsr"}), "pinned"),
        (lambda k: asp.compile("spmv", A, db="sqlite://"), "in memory"),
        (lambda k: A.astype("f4,("), "unknown dtype"),
        (lambda k: A.asformat("coo"), "unknown format"),
        (lambda k: A.asformat("csr", block=(2, 2)), "has no block"),
        (lambda k: A.asformat("bsr", block=(0, 2)), "1 to 16"),
    ],
)
def test_bad_input_names_the_cause(call, cause):
    with pytest.raises(asp.AutosparseError, match=cause) as caught:
        call(asp.compile("spmm", A, width=16))
    assert isinstance(caught.value, ValueError | TypeError)


def test_a_kernel_follows_its_operands_unless_floating_values_or_the_caller_chose():
    integers = asp.SparseTensor(np.eye(2, dtype="int64"))
    assert asp.compile("spmv", integers)(np.full(2, 2**53 + 1)).tolist() == [2**53 + 1] * 2
    kernel = asp.compile("attention", A.astype("float64"), width=16)
    assert [kernel(*[X.astype(t)] * 3).dtype for t in ("f4", "f8")] == ["float32", "float64"]


def test_a_pin_holds_from_either_side():
    with pytest.raises(asp.InputError, match="MiB of memory"):
        n = 100_000
        np.ones(n) @ asp.SparseTensor.from_coo((range(n), [0] * n), shape=(n, n)).asformat("ell")
