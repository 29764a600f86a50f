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


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("cut.mtx", HEADER + "2 2 3\n1 1 1.0\n"),
        ("extra.mtx", HEADER + "2 2 1\n1 1 1.0\n2 2 1.0\n"),
        ("outside.mtx", HEADER + "2 2 1\n3 1 1.0\n"),
        ("huge.mtx", HEADER + "99999999999 2 0\n"),
        ("comma.mtx", HEADER + "2 2 2\n1 1 1\n2 2 1,5\n"),
        ("two_values.mtx", HEADER + "2 2 1\n1 1 1.5 2.5\n"),
        ("float_index.mtx", HEADER + "2 2 1\n1 1.0 3\n"),
        ("fraction.mtx", HEADER.replace("real", "integer") + "2 2 1\n1 1 1.5\n"),
        ("cut_in_a_number.mtx", HEADER + "2 2 3\n1 1 3\n2 2 1e"),
        ("oblong.mtx", "%%MatrixMarket matrix array real symmetric\n2 40\n" + "1\n" * 80),
        ("empty.mtx", ""),
        ("text.npz", "hello"),
        ("other.xyz", "1 2"),
        ("missing.mtx", None),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content):
    if content is not None:
        (tmp_path / name).write_text(content)
    with pytest.raises(asp.InputError, match=name):
        asp.load(tmp_path / name)


@pytest.mark.parametrize("data", [np.array([1.0]), np.array([{}], object)])
def test_an_npz_is_checked_and_never_unpickled(tmp_path, data):
    np.savez(tmp_path / "m.npz", format="csr", shape=(1, 2), indptr=[0, 1], indices=[9], data=data)
    with pytest.raises(asp.InputError, match=r"outside|allow_pickle"):
        asp.load(tmp_path / "m.npz")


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
