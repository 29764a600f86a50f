"""Matrices, references and process helpers that the tests share."""

import json
import subprocess
import sys
import textwrap
import zlib
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO

import numpy as np
from hypothesis import strategies as st
from sqlalchemy import NullPool, create_engine, text

import autosparse as asp
from autosparse.api.request import KernelRequest
from autosparse.backends.defaults import with_defaults
from autosparse.cli import run
from autosparse.formats import FORMATS
from autosparse.measure.result import Result
from autosparse.records.connection import reading
from autosparse.records.writer import journal_in

COMMAND = [sys.executable, "-m", "autosparse"]


def cli(*args):
    return subprocess.run([*COMMAND, *map(str, args)], capture_output=True, text=True, timeout=200)


def run_cli(*args):
    """As `cli`, but in this process, which is quicker."""
    with redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as err:
        status = run(list(map(str, args)))
    return subprocess.CompletedProcess(args, status, out.getvalue(), err.getvalue())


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
        "order": ["natural", "length", "neighbours", "communities"],
        "threads": [1, 2, 3, 5],
        "chunks": [1, 3],
        "split": ["rows", "work", "entries"],
        "prefetch": [0, 8],
        "stream": [False, True],
        "prefetch_matrix": [False, True],
    }
    options |= {
        knob.name: [n for n in (1, 2, 3, 4, 5, 8) if n in knob.values] for knob in FORMATS[format].knobs
    }
    return {"format": format} | {name: values[rng.integers(len(values))] for name, values in options.items()}


def generator_for(*names):
    return np.random.default_rng(zlib.crc32(repr(names).encode()))


def workload_of(A, width=None, dtype=None, **where):
    op = "spmv" if width is None else "spmm"
    return KernelRequest.of(op, A, width=width, dtype=dtype, format=None, params={}, **where).workload


def execute(db, sql, **values):
    """Plain SQL, on a file or a server. Returns its rows."""
    url = str(db).replace("postgresql:", "postgresql+psycopg:") if "://" in str(db) else f"sqlite:///{db}"
    with create_engine(url, poolclass=NullPool).begin() as connection:
        result = connection.execute(text(sql), values)
        return [dict(row) for row in result.mappings()] if result.returns_rows else []


def logged(db, table):
    """A table's rows, from the oldest. A log that is not yet made has none."""
    in_order = " order by created" * (table in ("trials", "finalists"))
    with reading(db) as connection:
        if connection is None:
            return []
    rows = execute(db, f"select * from {table}{in_order}")
    for row in rows:
        if config := row.get("config"):
            row["config"] = asp.Config(json.loads(config) if isinstance(config, str) else config)
    return rows


def log_trials(db, workload, name="name'); drop table trials; --"):
    """BSR is the fastest, then sliced ELL, and one has failed. Returns the journal and those that passed."""
    journal = journal_in(db, workload, 1)
    journal.add_workload(name)
    configs = [with_defaults({"format": format}, workload) for format in ("csr", "bsr", "sell")]
    for config, seconds in zip(configs, (3.0, 1.0, 2.0), strict=True):
        journal.add_trial(config, Result("ok", seconds, seconds / 3))
    journal.add_trial(configs[0].replace(unroll=16), Result("wrong"))
    return journal, configs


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
        "longest": [0, 2, 5, 40],
        "order": ["natural", "length", "neighbours", "communities"],
        "warps": [1, 4],
        "merge": ["block", "launch"],
        "tile_major": [False, True],
    }
    options |= {knob.name: [n for n in (1, 2, 3, 4, 8) if n in knob.values] for knob in FORMATS[format].knobs}
    return {"format": format} | {name: values[rng.integers(len(values))] for name, values in options.items()}
