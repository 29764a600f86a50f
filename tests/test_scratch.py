"""A kernel's scratch memory follows its work, however many threads it has and however skewed the rows are."""

import math

import numpy as np
import pytest

import autosparse as asp
from autosparse.api.request import KernelRequest
from autosparse.backends.cpu.arguments import arguments_for
from autosparse.backends.cpu.backend import BACKEND
from autosparse.backends.defaults import with_defaults
from autosparse.ops.terms import VALUE
from autosparse.runtime.launch import Scratch

ENTRIES = 200_000


def scratch_bytes(op, A, width, **choices):
    workload = KernelRequest.of(op, A, width=width, dtype=None, format=None, params={}, threads=64).workload
    plan = BACKEND.plan(workload, with_defaults({"threads": 64, **choices}, workload))
    arguments = arguments_for(workload, plan, BACKEND.pack(workload, plan), {VALUE.name: None}, [])
    scratch = [each for each in arguments.values() if isinstance(each, Scratch)]
    return sum(math.prod(each.shape) * np.dtype(each.dtype).itemsize for each in scratch)


def one_long_row(rows):
    return asp.SparseTensor.from_coo((np.zeros(ENTRIES, int), np.arange(ENTRIES)), shape=(rows, ENTRIES))


@pytest.mark.parametrize(("op", "width"), [("softmax", None), ("attention", 8)])
@pytest.mark.parametrize("format", ["csr", "grouped"])
def test_a_long_row_is_buffered_once(op, width, format):
    assert scratch_bytes(op, one_long_row(500), width, format=format) < 16 * ENTRIES


def test_threads_do_not_each_copy_an_operand_that_dwarfs_their_work():
    A = asp.SparseTensor.from_coo(([0], [0]), shape=(100, 1_000_000))
    operand_bytes = 4 * 64 * A.shape[1]
    assert scratch_bytes("linear", A, 64) < 5 * operand_bytes


def test_a_chunk_of_empty_rows_does_not_size_every_thread():
    rng, rows = np.random.default_rng(0), 300_000
    A = asp.SparseTensor.from_coo(rng.integers(0, 200, (2, 20 * rows)), shape=(rows, 200))
    result_bytes = 4 * 64 * rows
    assert scratch_bytes("linear", A, 64, chunks=4) < 1.5 * result_bytes


@pytest.mark.parametrize("format", ["csr", "sell"])
def test_the_rows_of_many_threads_do_not_meet(format):
    rng = np.random.default_rng(1)
    row = np.sort(np.minimum(rng.zipf(1.3, 20_000), 700)) - 1
    scores = rng.normal(size=len(row))
    A = asp.SparseTensor.from_coo((row, rng.integers(0, 900, len(row))), scores, shape=(700, 900))
    config = {"format": format, "threads": 16, "chunks": 8}
    weights = asp.compile("softmax", A, dtype="float64", config=config, threads=16)().values
    np.testing.assert_allclose(weights, np.exp(scores) / np.bincount(row, np.exp(scores))[row])


def test_a_linear_layer_with_a_long_run_of_empty_rows():
    rng = np.random.default_rng(2)
    A = asp.SparseTensor.from_coo(rng.integers(0, 40, (2, 400_000)), shape=(20_000, 40))
    X = rng.integers(-3, 4, (5, 40)).astype("float32")
    kernel = asp.compile("linear", A, width=5, config={"threads": 4, "chunks": 16}, threads=4)
    np.testing.assert_array_equal(kernel(X), X @ A.to_scipy().T)
