"""SpMM and SpMV x format x dtype, under random configs: a config changes speed, never the answer."""

from dataclasses import replace

import numpy as np
import pytest
from support import assert_product, generator_for, random_choices, random_matrix, workload_of

import autosparse as asp
from autosparse.backends.cpu.backend import BACKEND
from autosparse.dispatch import choice as dispatch
from autosparse.formats import FORMATS
from autosparse.schedule.pin import Pin

WIDTHS = {"spmm": [1, 2, 7, 16, 32, 100, 128], "spmv": [None] * 7}

pytestmark = [pytest.mark.parametrize("format", FORMATS)]
every_call = pytest.mark.parametrize(
    ("op", "dtype"), [(op, t) for op in WIDTHS for t in ("float32", "float64")]
)


def check(op, A, rng, width=None, **options):
    kernel = asp.compile(op, A, width=width, **options)
    features = () if width is None else (width,)
    X = rng.uniform(-1, 1, (A.shape[1], *features)).astype(kernel.dtype)
    guarded = np.full((A.shape[0] + 2, *features), 7, kernel.dtype)
    assert_product(kernel(X, out=guarded[1:-1]), A, X)
    assert (guarded[[0, -1]] == 7).all()
    if len(X):  # padding reads the first row, and rows beside the real entries
        X[0], X[rng.integers(len(X))], X[-1] = np.inf, np.nan, -np.inf
        assert_product(kernel(X), A, X)


@every_call
def test_random_configs(op, dtype, format):
    rng = generator_for(op, dtype, format)
    for width in WIDTHS[op]:
        choices = random_choices(rng, format)
        for shape in ((131, 301, 3000), (37, 530, 150)):
            A = random_matrix(rng, *shape, dtype)
            check(op, A, rng, width, config=choices, threads=5)


@every_call
def test_degenerate_shapes(op, dtype, format):
    rng = generator_for(op, dtype, format)
    choices = random_choices(rng, format)
    for shape in ((0, 0, 0), (0, 5, 0), (5, 0, 0), (4, 3, 0), (1, 1, 1), (1, 40, 30), (40, 1, 30), (2, 3, 4)):
        A = random_matrix(rng, *shape, dtype)
        check(op, A, rng, WIDTHS[op][2], config=choices, threads=5)


@pytest.mark.parametrize("width", [None, 48, 100])
def test_the_shapes_made_for_wider_vectors(width, format):
    """LLVM splits 512-bit vectors where the host has none, so their logic runs on any machine."""
    rng = generator_for(width, format)
    A = random_matrix(rng, 131, 301, 3000)
    workload = workload_of(A, width)
    workload = replace(workload, device=replace(workload.device, isa="avx512"))
    choices = random_choices(rng, format) | {"vector_bits": 512, "unroll": 16}
    [shape], out = workload.operand_shapes.values(), np.empty(workload.result_shape, "float32")
    X = rng.uniform(-1, 1, shape).astype("float32")
    kernel = BACKEND.build(workload, dispatch.from_config(workload, Pin(), choices))
    BACKEND.bind(kernel, A.stored).program(workload.operand_shapes)([X], out)
    assert_product(out, A, X)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_prefetching_of_a_matrix_that_outgrows_the_caches(dtype, format):
    rng = generator_for(dtype, format)
    A = random_matrix(rng, 131, 301, 3000, dtype)
    workload = workload_of(A)
    workload = replace(workload, device=replace(workload.device, l2=1, l3=4))
    choices = random_choices(rng, format) | {"prefetch_matrix": True, "prefetch": 8}
    x, out = rng.uniform(-1, 1, 301).astype(dtype), np.empty(131, dtype)
    kernel = BACKEND.build(workload, dispatch.from_config(workload, Pin(), choices))
    assert kernel.plan.spec.prefetch_matrix or kernel.plan.spec.format.by_columns
    BACKEND.bind(kernel, A.stored).program(workload.operand_shapes)([x], out)
    assert_product(out, A, x)


def test_duplicates_add_up(format):
    A = asp.SparseTensor.from_coo(([0, 0, 0], [2, 0, 2]), [1.0, 2.0, 3.0], shape=(1, 3)).asformat(format)
    assert (A @ np.eye(3)).tolist() == [[2, 0, 4]]


def test_a_stored_zero_meets_inf(format):
    A = asp.SparseTensor.from_coo(([0, 1], [0, 1]), [0.0, 1.0], shape=(2, 2)).asformat(format)
    np.testing.assert_array_equal(A @ np.array([np.inf, 3.0]), [np.nan, 3])


def test_more_columns_than_16_bits_hold(format):
    rng = generator_for(format)
    A = random_matrix(rng, 50, 200_000, 600)
    for panel_kib in (0, 256):
        config = {"format": format, "index_bits": 16, "panel_kib": panel_kib}
        check("spmv", A, rng, config=config)


def test_a_dense_operand_of_more_than_2_to_the_31_elements(format):
    columns, width = 2**24 + 8, 128
    X = np.zeros((columns, width), np.float32)  # the system gives memory only to the rows that are written
    X[-1], X[5] = np.arange(width), 1
    A = asp.SparseTensor.from_coo(([0, 1, 1], [columns - 1, 5, columns - 1]), shape=(2, columns))
    result = asp.compile("spmm", A, width=width, format=format)(X)
    assert result.tolist() == [list(range(width)), list(range(1, width + 1))]
