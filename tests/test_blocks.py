"""A matrix's own blocks are found from its pattern, whatever their size and wherever they start."""

import numpy as np
import pytest
import scipy.sparse as sp
from support import assert_product, generator_for, logged, workload_of

import autosparse as asp
from autosparse.backends.cpu.backend import BACKEND
from autosparse.backends.defaults import with_defaults
from autosparse.schedule import memory


def of_blocks(rng, block, offset=0, nodes=(90, 400), density=0.03):
    """Dense blocks at random, after so many rows and columns that are on their own."""
    blocks = sp.kron(sp.random_array(nodes, density=density, rng=rng), np.ones(block), format="csr")
    S = sp.block_diag([sp.eye_array(offset), blocks], format="csr", dtype="float64")
    S.data[:] = rng.uniform(-1, 1, S.nnz)
    return asp.SparseTensor(S)


def stored_for_each_entry(A, choices):
    workload = workload_of(A, threads=2)
    layout = BACKEND.pack(workload, BACKEND.plan(workload, with_defaults(choices, workload)))
    return len(layout.entries) / A.nnz


@pytest.mark.parametrize("offset", [0, 1, 2])
@pytest.mark.parametrize("block", [(1, 1), (2, 2), (3, 3), (5, 5), (7, 7), (4, 1), (1, 4), (16, 16)], ids=str)
def test_the_block_is_found_and_stored_without_fill(block, offset):
    rng = generator_for(block, offset)
    A = of_blocks(rng, block, offset)
    assert A.features.own_block == block
    choices = {"format": "ubsr", "block_rows": block[0], "block_cols": block[1]}
    assert stored_for_each_entry(A, choices) < 1.01
    x = rng.uniform(-1, 1, A.shape[1])
    assert_product(asp.compile("spmv", A, config=choices)(x), A, x)


@pytest.mark.parametrize("format", ["bsr", "ubsr"])
@pytest.mark.parametrize("asked", [(5, 5), (7, 3), (10, 5), (6, 6), (5, 1)], ids=str)
def test_fill_is_estimated_for_the_shape_that_is_asked_for(format, asked):
    A = of_blocks(generator_for(asked), (5, 5), nodes=(300, 400))
    choices = {"format": format, "block_rows": asked[0], "block_cols": asked[1]}
    estimate = memory.fill_of(asp.Config(choices), workload_of(A))
    assert estimate == pytest.approx(stored_for_each_entry(A, choices), rel=0.1)


def test_nodes_that_have_lost_unknowns_do_not_shift_the_others():
    rng = np.random.default_rng(0)
    S = of_blocks(rng, (3, 3), nodes=(300, 300)).to_scipy()
    kept = np.flatnonzero(rng.random(900) > 0.02)
    A, shape = asp.SparseTensor(S[kept][:, kept]), {"block_rows": 3, "block_cols": 3}
    assert A.features.own_block == (3, 3)
    assert stored_for_each_entry(A, {"format": "ubsr", **shape}) < 1.1
    assert stored_for_each_entry(A, {"format": "bsr", **shape}) > 1.5


@pytest.mark.parametrize(("offset", "format"), [(0, "bsr"), (2, "ubsr")])
def test_a_search_tries_the_block(offset, format, tmp_path):
    A = of_blocks(np.random.default_rng(1), (5, 5), offset)
    asp.tune("spmv", A, trials=3, db=tmp_path / "log.db")
    tried = [row["config"] for row in logged(tmp_path / "log.db", "trials") if row["status"] == "ok"]
    assert (format, 5, 5) in [(c.format, c.get("block_rows"), c.get("block_cols")) for c in tried]
