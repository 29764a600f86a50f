"""Matrices, references and process helpers that the tests share."""

import json
import sqlite3
import subprocess
import sys
import textwrap
import zlib
from contextlib import closing

import numpy as np
from hypothesis import strategies as st

import autosparse as asp
from autosparse.formats import FORMATS
from autosparse.job import Job

COMMAND = [sys.executable, "-m", "autosparse"]


def cli(*args):
    return subprocess.run([*COMMAND, *map(str, args)], capture_output=True, text=True, timeout=200)


def random_matrix(rng, rows, cols, nnz, dtype="float32"):
    """Unsorted, with duplicates, empty rows, one long row and a diagonal."""
    nnz *= bool(rows and cols)
    row, col = rng.integers(0, max(rows, 1), nnz), rng.integers(0, max(cols, 1), nnz)
    row[: nnz // 4] = rows // 2
    row[row % 7 == 3] -= 1
    col[-nnz // 3 :] = row[-nnz // 3 :] % max(cols, 1)
    order = rng.permutation(nnz)
    return asp.SparseTensor.from_coo(
        (row[order], col[order]), rng.uniform(-1, 1, nnz).astype(dtype), shape=(rows, cols)
    )


@st.composite
def matrices(draw, max_side=70):
    sizes = draw(st.tuples(st.integers(0, max_side), st.integers(0, max_side), st.integers(0, 400)))
    return random_matrix(np.random.default_rng(draw(st.integers(0, 2**16))), *sizes)


def reference(A, X):
    """The product in float64, entry by entry."""
    (row, col), X = A.coords, np.asarray(X, np.float64)
    result = np.zeros((A.shape[0], *X.shape[1:]))
    with np.errstate(invalid="ignore"):
        np.add.at(result, row, (A.values.astype(np.float64) * X[col].T).T)
    return result


def assert_product(result, A, X):
    """Equal within the rounding that the terms' size allows, and with the same Inf and NaN."""
    result, expected = np.asarray(result), reference(A, X)
    assert result.shape == expected.shape
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(result[~finite], expected[~finite])
    size = reference(A.with_values(abs(A.values)), abs(np.asarray(X)))
    assert (abs(result[finite] - expected[finite]) <= 16 * np.finfo(result.dtype).eps * size[finite]).all()


def random_choices(rng, format):
    """Legal knob values, with panels small enough to cut a small matrix."""
    options = {
        "vector_bits": [0, 128, 256, 512],
        "tile": [4, 16, 24, 32, 64, 256],
        "unroll": [1, 2, 4, 8],
        "tile_tasks": [False, True],
        "panel_kib": [0, 0, 1],
        "pack": [False, True],
        "index_bits": [16, 32],
        "order": ["natural", "length", "neighbours"],
        "threads": [1, 2, 3, 5],
        "chunks": [1, 3],
        "split": ["rows", "work", "entries"],
        "prefetch": [0, 8],
        "stream": [False, True],
    }
    options |= {
        knob.name: [n for n in (1, 2, 3, 4, 5, 8) if n in knob.values] for knob in FORMATS[format].knobs
    }
    return {"format": format} | {name: values[rng.integers(len(values))] for name, values in options.items()}


def generator_for(*names):
    return np.random.default_rng(zlib.crc32(repr(names).encode()))


def workload_of(A, width=None, dtype=None, **where):
    op = "spmv" if width is None else "spmm"
    return Job.of(op, A, width=width, dtype=dtype, format=None, params={}, **where).workload


def logged(db, table):
    """A table's rows, by plain SQL."""
    with closing(sqlite3.connect(db)) as connection:
        connection.row_factory = sqlite3.Row
        rows = [dict(row) for row in connection.execute(f"select * from {table} order by rowid")]
    return [
        row | {"config": asp.Config(json.loads(row["config"]))} if "config" in row else row for row in rows
    ]


def run_python(code, *args):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *args], capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    return done


def random_gpu_choices(rng, format):
    options = {
        "load_bits": [32, 64, 128, 128],
        "feature_lanes": [1, 2, 8, 32],
        "entry_lanes": [1, 2, 4, 32],
        "vectors": [1, 2, 3],
        "unroll": [1, 2, 4],
        "stage": [False, True],
        "partitions": [1, 1, 3],
        "longest": [0, 0, 5, 40],
        "order": ["natural", "length", "neighbours"],
        "split": ["rows", "entries"],
        "warps": [1, 4],
    }
    options |= {knob.name: [1, 2, 3, 4, 8] for knob in FORMATS[format].knobs}
    return {"format": format} | {name: values[rng.integers(len(values))] for name, values in options.items()}
