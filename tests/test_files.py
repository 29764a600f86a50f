"""Files of every kind: as publishers and people save them, damaged, and fuzzed."""

import bz2
import csv
import gzip
import io
import lzma
import struct
import tarfile
import zipfile
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import scipy.io
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import autosparse as asp
from autosparse.matrix.io.families import FAMILIES

SHARED = Path(__file__).parents[2] / "shared" / "files"
DENSE = np.array([[0, 1.5, 0], [0, 0, -2], [250, 0, 0.25]])
BANNER = "%%MatrixMarket matrix coordinate real general\n"
TEXTS = {
    "m.mtx": BANNER + "3 3 4\n1 2 1.5\n2 3 -2\n3 1 250\n3 3 0.25\n",
    "m.csv": "source,target,weight\n0,1,1.5\n1,2,-2\n2,0,250\n2,2,0.25\n",
    "m.txt": "# Nodes: 3 Edges: 4\n0\t1\t1.5\n1\t2\t-2\n2\t0\t250\n2\t2\t0.25\n",
    "m.rua": "Title\n 4 1 1 2 0\nRUA  3 3 4 0\n(4I2) (4I1) (1P,2D9.2)\n"
    " 1 2 3 5\n3123\n 2.50D+02 1.50D+00\n-2.00D+00 2.50-001\n",
    "m.smtx": "3, 3, 4\n0 1 2 4\n1 2 0 2\n",
}
HABITS = {
    "plain": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n  \n")).encode(),
    "comments": lambda text: text.replace("\n", "\n% é, 1 2\n").encode("latin-1"),
    "upper": lambda text: text.upper().encode(),
    "lower": lambda text: text.lower().encode(),
    "title": lambda text: f"Résumé of the 2024 network\n{text}".encode(),
    "trailing blanks": lambda text: text.replace("\n", "  \n").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.fixture
def load(tmp_path):
    def load(name, content, **options):
        (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return asp.load(path, **options)

    return load


def dense(A):
    return A.to_scipy().toarray().tolist()


def tar_of(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        for name, text in members.items():
            (member := tarfile.TarInfo(name)).size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return file.getvalue()


def saved(save, *args, **arrays):
    save(file := io.BytesIO(), *args, **arrays)
    return file.getvalue()


@pytest.mark.skipif(not SHARED.exists(), reason="needs the publishers' files")
def test_published_files():
    with (SHARED / "SOURCES.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert len(rows) > 40
    for row in rows:
        A = asp.load(SHARED / row["file"])
        assert (*A.shape, A.nnz) == tuple(int(row[n]) for n in ("rows", "cols", "nnz_stored")), row["file"]
        assert abs(A.values).sum(dtype=float) == pytest.approx(float(row["sum_abs"]), rel=1e-7), row["file"]


@pytest.mark.parametrize("name", TEXTS)
def test_habits_of_saving_change_nothing(load, name):
    expected = (DENSE != 0 if name == "m.smtx" else DENSE).tolist()
    for habit, save in HABITS.items():
        assert dense(load(f"données; {name.upper()}", save(TEXTS[name]))) == expected, habit
    for suffix, module in {".gz": gzip, ".bz2": bz2, ".xz": lzma}.items():
        assert dense(load(name + suffix, module.compress(TEXTS[name].encode()))) == expected
    assert (
        dense(
            load(
                "m.tar.gz",
                tar_of(
                    {f"m/{name}": TEXTS[name], "m/m_b.mtx": ""}
                    if name.endswith(("mtx", "rua"))
                    else {name: TEXTS[name]}
                ),
            )
        )
        == expected
    )


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\nMy graph;;\n\nFrom;To;Weight\n0;1;1,5\n1;2;-2\n;;\n2;0;250\n2;2;0,25\n",
        '"w","Target Id","label","Source Id"\n"1.5","1","a, #b","0"\n-2,2,,1\n250,0,c,2\n.25,2,d,2\n',
        ",id1,id2,value\n0,0,1,1.5\n1,1,2,-2\n2,2,0,250\n3,2,2,0.25\n",
        "a, b, weight,\n0, 1, 1.5,\n1, 2, -2,\n2, 0, +250,\n2, 2, 0.25,\n",
        "0.0e+00 1.0e+00 1.5\n  1   2  -2 # note\n2\t0 250\n2 2 25e-2",
    ],
)
def test_edge_lists_as_programs_write_them(load, text):
    assert dense(load("e.csv", text)) == DENSE.tolist()


@pytest.mark.parametrize("header", ["target,origin", "to_user,from_user", "toCity,city", "TO,FROM"])
def test_a_header_may_put_the_target_first(load, header):
    assert dense(load("e.csv", f"{header}\n0,1\n")) == [[0, 0], [1, 0]]


@pytest.mark.parametrize(
    "text",
    [
        "from,to\n#a,Room #1\n# a,note\n,\nRoom #1,Room #2\n# end\n",
        "#a #b\n#b c\n",
        "1,2\n2,abc\n",
        "Jos\xe8,Jos\xe9\nJos\xe9,Zo\xeb\n".encode("cp1252"),
    ],
)
def test_ids_may_be_any_names(load, text):
    assert dense(load("e.csv", text, renumber=True)) == [[0, 1, 0], [0, 0, 1], [0, 0, 0]]


def test_a_header_among_names_is_not_taken_for_an_edge(load):
    text = "user,item\nann,x\nbob,y\n"
    with pytest.raises(asp.InputError, match="a header or an edge"):
        load("e.csv", text, renumber=True)
    assert load("e.csv", text, renumber=True, columns=("user", "item")).nnz == 2


def test_a_graph_benchmark_may_be_stored_by_columns(load):
    parts = {
        f"adj_{part}": getattr(sp.csc_array(DENSE), part) for part in ("data", "indices", "indptr", "shape")
    }
    assert dense(load("m.npz", saved(np.savez, **parts, adj_format=b"csc"))) == DENSE.tolist()


def test_repeats_add_up_in_matrix_market_and_stay_apart_in_an_edge_list(load):
    A, B = load("m.mtx", BANNER + "2 2 3\n2 1 1\n1 1 5\n2 1 2\n"), load("e.txt", "1 0 1\n0 0 5\n1 0 2\n")
    assert (A.values.tolist(), B.values.tolist(), dense(A)) == ([3, 5], [1, 5, 2], dense(B))


def test_what_is_ambiguous_names_the_option_that_settles_it(load):
    sparse, weights = sp.csc_array(DENSE), DENSE.astype(ml_dtypes.bfloat16)
    arrays = {
        f"{name}_{part}": getattr(sparse.tocsr(), part)
        for name in "ab"
        for part in ("data", "indices", "indptr", "shape")
    }
    several = {
        "m.mat": (saved(scipy.io.savemat, {"a": sparse.T, "s": {"b": sparse}, "x": DENSE}), "s.b"),
        "m.npz": (saved(np.savez, **arrays, names=np.array([{}], object)), "b"),
        "m.tgz": (tar_of({"x/a.mtx": "", "x/b.mtx": TEXTS["m.mtx"]}), "x/b.mtx"),
        "m.safetensors": (
            safetensors.numpy.save({"a": DENSE, "b": weights.reshape(3, 1, 3), "c": DENSE[0]}),
            "b",
        ),
    }
    for name, (content, key) in several.items():
        for wrong in (None, "c"):
            with pytest.raises(asp.InputError, match=f"{name}: .*--key.* {key}"):
                load(name, content, key=wrong)
        assert dense(load(name, content, key=key)) == DENSE.tolist()
    timed = "user,item,time,stars\n0,1,99,4\n"
    with pytest.raises(asp.InputError, match="--columns"):
        load("e.csv", timed)
    assert dense(load("e.csv", timed, columns=("Item", "user", 4))) == [[0, 0], [4, 0]]
    for named in ("bob,ann\nann,cy\n", "from,to\nbob, ann\nann,cy\n", "20 3\n3 100000000000\n"):
        with pytest.raises(asp.InputError, match="--renumber"):
            load("e.csv", named)
        assert dense(load("e.csv", named, renumber=True)) == [[0, 0, 1], [1, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.mtx", BANNER + "2 2 3\n1 1 1.0\n", "line 3.*cut off"),
        ("m.mtx", BANNER + "2 2 1\n1 1 1.0\n\n2 2 1.0\n", "line 5.*only 1"),
        ("m.mtx", BANNER + "2 2 2\n1 1 1\n%\n2 3 1.0\n", "line 5.*column is outside"),
        ("m.mtx", BANNER + "2 2 1\n0 1 1.0\n", "line 3.*row is outside"),
        ("m.mtx", BANNER + "2 2 2\n1 1 1\n2 2 1,5\n", "line 4.*decimal point"),
        ("m.mtx", BANNER + "2 2 2\n1 1 1\n2 2 1.5.3\n", "line 4"),
        ("m.mtx", BANNER + "2 2 2\n1 1 1\n1 2 1 2 2 1\n", "line 4"),
        ("m.mtx", BANNER + "2 2 1\n1 1.0 3\n", "line 3"),
        ("m.mtx", BANNER.replace("real", "integer") + "2 2 1\n1 1 1.5\n", "line 3"),
        ("m.mtx", BANNER + "2 2 3\n1 1 3\n2 2 1e", "line 4"),
        ("m.mtx", "%%MatrixMarket matrix array real symmetric\n2 40\n" + "1\n" * 80, "square"),
        ("m.mtx", BANNER + "99999999999 2 0\n", "line 2.*limit"),
        ("m.mtx", "", "banner"),
        ("e.txt", "0 1\n" * 300_000 + "1 2 3\n0 1\n", "line 300,001"),
        ("e.txt", "0 1\n1", "line 2"),
        ("e.txt", "0 1\n1 -2\n", "line 2.*whole number"),
        ("e.txt", "0 1.5\n", "line 1.*whole number"),
        ("e.txt", "3 3 2\n0 1\n1 2\n", "line 2"),
        ("e.csv", "0,1x\n1,2\n", "line 1.*neither"),
        ("e.csv", "a,b\nc,d\n1,2\n", "line 2.*neither"),
        ("e.csv", "0,1,n/a\n1,2,0.5\n", "line 1.*weight"),
        ("e.tsv", "0\t1\t\n1\t2\t0.5\n", "line 1.*weight"),
        ("e.csv", "from,to,score\n0,1,\n1,2,0.5\n", "--columns"),
        ("e.txt", "0 1\n1 3000000000\n", "line 2.*--renumber"),
        ("e.txt", "0 1 {'weight':2}\n", "line 1.*weight"),
        ("e.csv", "from,to\n0,1\n#N/A,2\n", "line 3"),
        ("e.csv", ",0,1\n0,5,6\n", "line 1"),
        ("e.csv", "from;to\n1.000;2\n", "decimals or thousands"),
        ("e.csv", "0;1;1,234\n", "decimals or thousands"),
        ("e.csv", 'from,to,note\n0,1,"a,b"\n1,2,"open\n2,3,x\n3,4,shut\n', "line [345]"),
        ("e.csv", "from,to\n", "no edges"),
        ("e.txt", TEXTS["m.txt"].rpartition("2\t2")[0], "line 4.*cut off"),
        ("m.rua", TEXTS["m.rua"][:-3], "line 8.*cut off"),
        ("m.rua", TEXTS["m.rua"].partition("-2.00")[0], "line 7.*cut off"),
        ("m.rua", TEXTS["m.rua"].replace("3123", "3124"), "line 6.*outside"),
        ("m.rua", TEXTS["m.rua"].replace("RUA", "RUE"), "elements"),
        ("m.smtx", TEXTS["m.smtx"][:-3], "line 3.*cut off"),
        ("m.smtx", TEXTS["m.smtx"].replace("0 2\n", "0 3\n"), "line 3.*outside"),
        ("m.mtx.gz", gzip.compress(TEXTS["m.mtx"].encode())[:-12], "cut off at byte"),
        ("m.tar.gz", gzip.compress(gzip.decompress(tar_of({"m.mtx": "1" * 9999}))[:2000]), "cut off at byte"),
        ("m.tar.gz", tar_of({"m/m.mtx": BANNER + "1 1 1\n"}), "m/m.mtx: line 2"),
        ("m.mat", saved(scipy.io.savemat, {"a": sp.csc_array(DENSE)})[:-9], "cut off.*byte 128"),
        ("m.safetensors", safetensors.numpy.save({"a": DENSE})[:-9], "cut off at byte"),
        ("m.npz", "hello", "not an .npz"),
        (
            "m.npz",
            saved(np.savez, format="csr", shape=(1, 2), indptr=[0, 1], indices=[9], data=[1.0]),
            "outside",
        ),
        (
            "m.npz",
            saved(np.savez, adj_shape=(1, 2), adj_indptr=[0, 1], adj_indices=[0], adj_data=[{}]),
            "pickle",
        ),
        ("m.xyz", "1 2", "unknown kind"),
    ],
    ids=lambda value: value if len(value) < 30 and isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_place(load, name, content, cause):
    with pytest.raises(asp.InputError, match=f"{name}: .*{cause}"):
        load(name, content)


def test_claims_beyond_memory_are_refused_unread(load, monkeypatch):
    monkeypatch.setattr("autosparse.matrix.io.limits.memory_limit", lambda: 2**30)
    with zipfile.ZipFile(npz := io.BytesIO(), "w") as archive:
        archive.writestr("adj_indptr.npy", "")
        archive.filelist[0].file_size = 2**31
    inner = zlib.compress(struct.pack("<II", 14, 2**31))
    claims = {
        "rows.mtx": BANNER + "2000000000 2 0\n",
        "entries.mtx": BANNER + "2 2 2000000000\n",
        "e.txt": "0 2000000000\n",
        "m.rua": TEXTS["m.rua"].replace("3 3 4", "3 3 2000000000"),
        "m.smtx": "2000000000, 1, 1\n",
        "m.npz": npz.getvalue(),
        "shape.npz": saved(sp.save_npz, sp.csc_array((2_000_000_000, 1))),
        "m.mat": saved(scipy.io.savemat, {}) + struct.pack("<II", 15, len(inner)) + inner,
    }
    for name, content in claims.items():
        with pytest.raises(asp.InputError, match="GiB of memory"):
            load(name, content)
    with pytest.raises(asp.InputError, match="200 times"):
        load("bomb.txt.gz", gzip.compress(b"0 0\n" * 2**20) * 5000)


@given(
    seed=st.integers(0, 2**16),
    side=st.integers(1, 9),
    symmetry=st.sampled_from(["general", "symmetric", "skew-symmetric", "hermitian"]),
    dtype=st.sampled_from([np.int64, np.float64, np.complex128]),
    as_array=st.booleans(),
)
def test_what_scipy_writes_is_read(load, seed, side, symmetry, dtype, as_array):
    rng = np.random.default_rng(seed)
    real, imaginary = rng.normal(0, 99, (2, side, side)) * (rng.random((side, side)) < 0.5)
    matrix = real + 1j * imaginary if dtype is np.complex128 else real.astype(dtype)
    matrix = (
        matrix
        + {"general": 0, "symmetric": matrix.T, "skew-symmetric": -matrix.T, "hermitian": matrix.T.conj()}[
            symmetry
        ]
    )
    A = load(
        "m.mtx", saved(scipy.io.mmwrite, matrix if as_array else sp.coo_array(matrix), symmetry=symmetry)
    )
    assert dense(A) == matrix.tolist()
    if dtype is np.float64 and matrix.any():
        scipy.io.hb_write(text := io.StringIO(), sp.csc_array(matrix))
        assert dense(load("m.hb", text.getvalue())) == matrix.tolist()


@pytest.mark.parametrize("name", TEXTS)
def test_a_fuzzed_file_loads_whole_or_is_refused(load, name):
    original, loaded, refused = TEXTS[name].encode(), set(), set()
    pieces = st.sampled_from(
        [b"", b"\n", b" ", b",", b";", b"-", b".", b"0", b"77", b'"', b"\t", b"e", b"(", b"\0", b"\xff"]
    )

    @settings(max_examples=300)
    @given(data=st.data())
    def fuzz(data):
        edited = bytearray(original)
        for _ in range(data.draw(st.integers(1, 3))):
            at = data.draw(st.integers(0, len(edited)))
            edited[at : at + data.draw(st.sampled_from([0, 1, 1, 5, 999]))] = data.draw(pieces)
        content = bytes(edited)
        try:
            A = load(name, content)
        except asp.InputError:
            refused.add(content)
            return
        loaded.add(content)
        A.to_scipy().check_format(full_check=True)
        intact = set(content.split(b"\n")) & set(original.split(b"\n")[1:-1])
        assert A.nnz >= len(intact) or name not in ("m.csv", "m.txt")

    fuzz()
    assert len(loaded - {original}) >= 5
    assert len(refused) >= 5


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.mtx", BANNER.replace("general", "symmetric") + "2 2 3\n1 1 4\n2 1 1\n2 2 3\n"),
        ("m.mtx", BANNER.replace("general", "skew-symmetric") + "3 3 2\n2 1 1\n3 2 5\n"),
        ("m.mtx", "%%MatrixMarket matrix array real general\n2 2\n1\n2\n3\n4\n"),
        ("m.rua", TEXTS["m.rua"]),
        ("m.smtx", "1, 3, 2\n0 2\n2 0\n"),
        ("m.mat", saved(scipy.io.savemat, {"a": sp.csc_array(DENSE)})),
        ("m.npz", saved(sp.save_npz, sp.csc_array(DENSE))),
        ("m.npz", saved(sp.save_npz, sp.dia_array(DENSE))),
        ("m.npz", saved(sp.save_npz, sp.bsr_array(np.arange(1.0, 9).reshape(2, 4), blocksize=(2, 2)))),
        ("m.npz", saved(np.savez, adj_shape=(1, 2), adj_indptr=[0, 2], adj_indices=[1, 0], adj_data=[1, 2])),
        ("out.m", "% sym posweighted\n2 3 5\n1 2 7\n"),
    ],
    ids=lambda value: value if len(value) < 9 else "",
)
def test_entries_that_a_file_does_not_list_one_by_one_are_in_row_order(load, name, content):
    A = load(name, content)
    positions = list(zip(*A.coords, strict=True))
    assert positions == sorted(positions)
    assert dense(A.with_values(A.to_scipy().data)) == dense(A)


@pytest.mark.parametrize("family", FAMILIES)
def test_generated_entries_are_in_row_order(family):
    A = asp.load(f"gen:{family}")
    assert np.array_equal(A.values, A.to_scipy().data)
