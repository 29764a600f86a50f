"""The folders of 10x Genomics, and HDF5 files: AnnData's, Cell Ranger's and MATLAB 7.3's."""

import gzip
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

import autosparse as asp
from autosparse.batch.tasks import sources_in

COUNTS = np.array([[0, 4], [0, 0], [7, 1]])
TEXTS = {
    "matrix.mtx": "%%MatrixMarket matrix coordinate integer general\n"
    '%metadata_json: {"format_version": 2}\n3 2 3\n3 1 7\n1 2 4\n3 2 1\n',
    "barcodes.tsv": "AAAC-1\nAAAG-1\n",
    "features.tsv": "1\t2\n3\t4\n5\t6\n",
}


def loaded(*args, **options):
    return asp.load(*args, **options).to_scipy().toarray().tolist()


def write_sample(folder, prefix="", ending=".gz"):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in TEXTS.items():
        (folder / f"{prefix}{name}{ending}").write_bytes((gzip.compress if ending else bytes)(text.encode()))


@pytest.mark.parametrize("endings", [[".gz"], [""], ["", ".gz"]])
@pytest.mark.parametrize(("inner", "prefix"), [(".", ""), ("outs/filtered/hg19", ""), (".", "GSM1_")])
def test_a_folder_and_its_archive(tmp_path, inner, prefix, endings):
    for ending in endings:
        write_sample(tmp_path / "sample" / inner, prefix, ending)
    archive = shutil.make_archive(tmp_path / "sample", "gztar", tmp_path, "sample")
    assert loaded(tmp_path / "sample") == loaded(archive) == COUNTS.tolist()
    found = {Path(source).name for source in sources_in(str(tmp_path / "sample"))}
    assert found == {f"{prefix}matrix.mtx{ending}" for ending in endings}
    with pytest.raises(asp.InputError, match=f"names the rows or columns of {prefix}matrix"):
        asp.load(tmp_path / "sample" / inner / f"{prefix}features.tsv{endings[0]}")


def test_several_samples_need_a_key(tmp_path):
    write_sample(tmp_path / "raw"), write_sample(tmp_path / "filtered")
    with pytest.raises(asp.InputError, match=r"filtered/matrix\.mtx\.gz, raw/matrix\.mtx\.gz"):
        asp.load(tmp_path)
    assert loaded(tmp_path, key="raw/matrix.mtx.gz") == COUNTS.tolist()


def test_features_without_a_matrix_are_edges(tmp_path):
    (tmp_path / "features.tsv").write_text(TEXTS["features.tsv"])
    assert asp.load(tmp_path / "features.tsv").nnz == 3


def write_compressed(file, name, matrix, **attributes):
    group = file.create_group(name)
    for array in ("data", "indices", "indptr"):
        group.create_dataset(array, data=getattr(matrix, array), compression="gzip")
    group.attrs.update(attributes)
    return group


@pytest.fixture
def h5ad(tmp_path):
    with h5py.File(path := tmp_path / "cells.h5ad", "w") as file:
        write_compressed(file, "X", sp.csr_array(COUNTS), **{"encoding-type": "csr_matrix", "shape": (3, 2)})
        write_compressed(
            file, "raw.X", sp.csc_array(2 * COUNTS), h5sparse_format=b"csc", h5sparse_shape=(3, 2)
        )
        file["layers/scaled"] = COUNTS / 2
        file["obs/_index"] = ["a", "b", "c"]
    return path


def test_anndata(h5ad):
    assert loaded(h5ad) == COUNTS.tolist()
    assert loaded(h5ad, key="raw.X") == (2 * COUNTS).tolist()
    assert loaded(h5ad, key="layers/scaled") == (COUNTS / 2).tolist()
    with pytest.raises(asp.InputError, match=r"takes one of X, layers/scaled, raw.X$"):
        asp.load(h5ad, key="counts")


def test_an_embedding_is_not_taken_for_a_missing_x(tmp_path):
    with h5py.File(path := tmp_path / "cells.h5ad", "w") as file:
        file["obsm/X_pca"] = COUNTS
    with pytest.raises(asp.InputError, match="no X: for its obsm/X_pca, pass"):
        asp.load(path)
    assert loaded(path, key="obsm/X_pca") == COUNTS.tolist()


def test_cell_ranger(tmp_path):
    with h5py.File(path := tmp_path / "filtered_feature_bc_matrix.h5", "w") as file:
        write_compressed(file, "matrix", sp.csc_array(COUNTS))["shape"] = np.int32([3, 2])
    (tmp_path / "molecule_info.h5").touch()
    assert loaded(path) == COUNTS.tolist()
    assert list(sources_in(str(tmp_path))) == [str(path)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("indices", [1, 0, 9], "outside the 2 columns"),
        ("indptr", [0, 1, 3], "indptr must have 4"),
        ("indptr", [0, 1, 1, 2**40], "over the limit"),
        ("data", [1.0], "must hold 3 numbers"),
        ("data", h5py.ExternalLink("other.h5", "data"), "lacks an array 'data'"),
    ],
)
def test_damaged_arrays(h5ad, name, content, message):
    with h5py.File(h5ad, "a") as file:
        del file["X"][name]
        file["X"][name] = content
    with pytest.raises(asp.InputError, match=f"cells.h5ad: .*{message}"):
        asp.load(h5ad)


def test_a_cut_off_file_and_a_missing_library(h5ad, monkeypatch):
    h5ad.write_bytes(h5ad.read_bytes()[:2000])
    with pytest.raises(asp.InputError, match=r"cells.h5ad: .*truncated"):
        asp.load(h5ad)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(asp.InputError, match="needs h5py"):
        asp.load(h5ad)


@pytest.mark.parametrize("dense", [COUNTS * 1.5, COUNTS * (1 + 2j), COUNTS * 0.0])
def test_matlab(tmp_path, dense):
    def stored(array):
        return array.view([("real", "f8"), ("imag", "f8")]) if array.dtype.kind == "c" else array

    matrix = sp.csc_array(dense)
    with h5py.File(path := tmp_path / "m.mat", "w", userblock_size=512) as file:
        for name in ("Problem/A", "Problem/Zeros"):
            group = file.create_group(name)
            group.attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_sparse=np.uint64(3))
            group["jc"] = matrix.indptr.astype("u8")
            if matrix.nnz:
                group["ir"], group["data"] = matrix.indices.astype("u8"), stored(matrix.data)
        for name, kind, array in [
            ("D", "double", stored(dense.T.copy())),
            ("title", "char", np.ones((4, 1), "u2")),
        ]:
            file.create_dataset(name, data=array).attrs["MATLAB_class"] = np.bytes_(kind)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    assert loaded(path) == loaded(path, key="D") == dense.tolist()
    with pytest.raises(asp.InputError, match=r"one of D, Problem.A, Problem.Zeros$"):
        asp.load(path, key="title")


def test_a_file_that_matlab_wrote():
    folder = Path(scipy.io.matlab.__file__).parent / "tests" / "data"
    expected = scipy.io.loadmat(folder / "testdouble_7.4_GLNX86.mat")["testdouble"]
    assert loaded(folder / "testhdf5_7.4_GLNX86.mat") == expected.tolist()
