import gzip
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

import autosparse as asp

MATRIX = sp.random_array((7, 5), density=0.4, rng=0)
HEADER = "%%MatrixMarket matrix coordinate real general\n"
SHARED = Path(__file__).parents[2] / "shared" / "files"


def test_files_round_trip(tmp_path):
    scipy.io.mmwrite(tmp_path / "m.mtx", MATRIX)
    (tmp_path / "m.mtx.gz").write_bytes(gzip.compress((tmp_path / "m.mtx").read_bytes()))
    sp.save_npz(tmp_path / "csc.npz", MATRIX.tocsc())
    sp.save_npz(tmp_path / "é coo.npz", MATRIX)
    for name in ("m.mtx", "m.mtx.gz", "csc.npz", "é coo.npz"):
        A = asp.load(tmp_path / name)
        assert A.name == name
        np.testing.assert_allclose(A.to_scipy().toarray(), MATRIX.toarray())


def test_numbers_as_fortran_writes_them(tmp_path):
    (tmp_path / "m.mtx").write_text(HEADER + "% D, 1,5\n\n2 2 2\n1 1 1.5D+03\n2 2 -Inf")
    assert asp.load(tmp_path / "m.mtx").values.tolist() == [1500, -np.inf]


def test_an_array_file_without_rows(tmp_path):
    (tmp_path / "m.mtx").write_text("%%MatrixMarket matrix array real general\n0 3\n")
    assert asp.load(tmp_path / "m.mtx").shape == (0, 3)


def test_a_pattern_file_takes_the_dense_dtype(tmp_path):
    (tmp_path / "p.mtx").write_text("%%MatrixMarket matrix coordinate pattern symmetric\n2 2 1\n2 1\n")
    A = asp.load(tmp_path / "p.mtx")
    assert (A.dtype, A.to_scipy().toarray().tolist()) == (np.float32, [[0, 1], [1, 0]])


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(asp.InputError, match=r"missing.mtx: No such file"):
        asp.load(tmp_path / "missing.mtx")


@pytest.mark.skipif(not SHARED.exists(), reason="needs the publishers' files")
def test_published_matrix_market_files():
    paths = sorted((SHARED / "mtx").iterdir())
    assert paths
    for path in paths:
        expected = sp.coo_array(scipy.io.mmread(path)).toarray()
        np.testing.assert_array_equal(asp.load(path).to_scipy().toarray(), expected, err_msg=path.name)


@pytest.mark.parametrize(
    ("name", "shape", "nnz"),
    [
        ("gen:rmat:scale=10", (1024, 1024), pytest.approx(13000, rel=0.2)),
        ("gen:fem:side=3,block=2", (54, 54), 7**3 * 4),
        ("gen:stencil:side=5,dims=3", (125, 125), 7 * 125 - 6 * 25),
        ("gen:pruned:rows=100,cols=50,sparsity=0.8", (100, 50), 1000),
        ("gen:layer:rows=100,cols=50,sparsity=0.8,block=2", (100, 50), 1000),
        ("gen:social:nodes=500,degree=6", (500, 500), pytest.approx(2800, rel=0.1)),
        ("gen:words:rows=50,cols=900,length=9", (50, 900), pytest.approx(440, rel=0.1)),
        ("gen:mesh:nodes=100,degree=5,block=2,fixed=0", (200, 200), pytest.approx(2400, rel=0.1)),
        ("gen:circuit:nodes=500,degree=4", (500, 500), pytest.approx(2400, rel=0.1)),
        ("gen:program:rows=300,cols=400,length=2", (300, 400), pytest.approx(790, rel=0.1)),
    ],
)
def test_generators_are_seeded(name, shape, nnz):
    A, same, other = asp.load(name), asp.load(name), asp.load(name + ",seed=1")
    assert (A.shape, A.nnz, A.dtype) == (shape, nnz, np.float32)
    assert (A.to_scipy() != same.to_scipy()).nnz == 0 < (A.to_scipy() != other.to_scipy()).nnz


@pytest.mark.parametrize(
    "name",
    [
        "gen:",
        "gen:rmat:size=3",
        "gen:rmat:scale=x",
        "gen:rmat:scale=99",
        "gen:fem:side=0",
        "gen:pruned:sparsity=2",
    ],
)
def test_bad_generator_names(name):
    with pytest.raises(asp.InputError):
        asp.load(name)
