"""The `window` format, whose SpMV reads the vector by permutes where the processor has them."""

import numpy as np
import pytest
import scipy.sparse as sp
from support import assert_product, generator_for, logged, random_matrix, workload_of

import autosparse as asp
from autosparse.backends.cpu.backend import BACKEND
from autosparse.backends.cpu.permutes import permutes
from autosparse.backends.defaults import with_defaults
from autosparse.hardware.devices import host_cpu
from autosparse.schedule.memory import fill_of


def pruned(density, shape=(200, 300)):
    rng = generator_for(density)
    return asp.SparseTensor(sp.random_array(shape, density=density, rng=rng, dtype="float32"))


@pytest.mark.parametrize(("dtype", "bits"), [("float32", 512), ("float32", 256), ("float64", 512)])
@pytest.mark.parametrize("vectors", [1, 2, 4])
@pytest.mark.parametrize("height", [8, 16])
def test_each_form_of_permute(dtype, bits, vectors, height):
    rng, lanes = generator_for(dtype, bits, vectors), bits // 8 // np.dtype(dtype).itemsize
    config = {"format": "window", "slice_height": height, "window": vectors * lanes, "vector_bits": bits}
    for columns in (301, vectors * lanes, vectors * lanes - 1):
        A = random_matrix(rng, 131, columns, 3000, dtype)
        kernel, x = asp.compile("spmv", A, config=config | {"unroll": 2}), rng.uniform(-1, 1, columns)
        assert_product(kernel(x.astype(dtype)), A, x.astype(dtype))
        x[0], x[-1] = np.inf, np.nan
        assert_product(kernel(x.astype(dtype)), A, x.astype(dtype))


@pytest.mark.parametrize("density", [0.02, 0.1, 0.3])
@pytest.mark.parametrize("order", ["natural", "length"])
def test_the_estimate_of_fill(density, order):
    workload = workload_of(A := pruned(density, (512, 1024)), threads=1)
    config = with_defaults({"format": "window", "slice_height": 16, "window": 16, "order": order}, workload)
    layout = BACKEND.pack(workload, BACKEND.plan(workload, config))
    assert fill_of(config, workload) == pytest.approx(len(layout.entries) / A.nnz, rel=0.2)


@pytest.mark.skipif(not permutes(host_cpu(), "float32", 8, 8), reason="this processor has no permutes")
def test_a_search_tries_windows_on_pruned_weights(tmp_path):
    asp.tune("spmv", pruned(0.2), trials=3, db=tmp_path / "log.db")
    assert ("window", "ok") in [
        (row["format"], row["status"]) for row in logged(tmp_path / "log.db", "trials")
    ]
