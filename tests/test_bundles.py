"""A bundle's round trip, with the stand-in as the other machine's GPU."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from stand_in import NAME
from support import cli, logged, random_matrix

import autosparse as asp
from autosparse.api.request import KernelRequest
from autosparse.backends.cuda.plan import CudaPlan
from autosparse.backends.defaults import default_config, with_defaults
from autosparse.bundle.writer import Bundle
from autosparse.hardware.devices import Gpu
from autosparse.measure.journal import RESULTS_HEADER, Journal
from autosparse.measure.result import Result
from autosparse.records.importing import import_results
from autosparse.schedule.pin import Pin

A = random_matrix(np.random.default_rng(0), 30, 40, 300)
ABSENT = [
    "tvm",
    "tvm_ffi",
    "torch",
    "sqlalchemy",
    "alembic",
    "optuna",
    "xgboost",
    "platformdirs",
    "typer",
    "rich",
    "cachetools",
    "xxhash",
]


def workload_for(op, width=None, dtype=None, **params):
    return KernelRequest.of(
        op, A, width=width, dtype=dtype, format=None, params=params, target=Gpu.any_of("sm_90")
    ).workload


def run(bundle, *args):
    """With no package but NumPy, SciPy and cuda-bindings in reach."""
    for name in ABSENT:
        (bundle / f"{name}.py").write_text("raise ImportError('not on this machine')")
    done = subprocess.run([sys.executable, bundle, *args], capture_output=True, text=True, cwd=bundle.parent)
    print(done.stdout, done.stderr)  # pytest shows it if the test fails
    return done


def test_the_round_trip(db, tmp_path, request):
    sp.save_npz(matrix := tmp_path / "m.npz", sp.coo_array((A.values, A.coords), shape=A.shape))
    bundle = tmp_path / "first"
    make = [
        "tune",
        matrix,
        "gen:stencil:side=4",
        "--width",
        8,
        "--target",
        "cuda",
        "--arch",
        "sm_90",
        "--json",
    ]
    first = json.loads(cli(*make, "--trials", 3, "--bundle", bundle).stdout)
    assert not db.exists()
    assert len(list((bundle / "matrices").iterdir())) == 1
    request.getfixturevalue("stand_in")  # the bundle was made with no GPU
    done = run(bundle)
    assert (done.returncode, done.stderr, done.stdout.count("x default")) == (0, "", 2)
    before = matrix.read_bytes()
    refused = run(bundle, "--out", matrix)
    assert (refused.returncode, "not a results file" in refused.stderr, matrix.read_bytes()) == (
        2,
        True,
        before,
    )
    added = [import_results(db, bundle / "results.jsonl")[0] for _ in range(2)]
    assert [+counts for counts in added] == [{"workload": 2, "trial": 8, "runoff": 2}, {}]
    record = asp.best("spmm", A, width=8, target="cuda")
    assert (record.device, record.matrix) == (NAME, "m.npz")
    assert asp.compile("spmm", A, width=8, target="cuda").origin == "measured"
    second = Bundle(tmp_path / "second", "sm_90").add_search("m.npz", workload_for("spmm", 8), Pin(), 6)
    assert len(set(second.candidates) - set(map(asp.Config, first[0]["candidates"]))) == 6
    assert second.standing == [record.config]


@pytest.mark.usefixtures("stand_in")
def test_the_runner_survives_kernels_that_fail(db, tmp_path):
    bundle, workload = Bundle(tmp_path / "b", "sm_90"), workload_for("spmm", 32)
    space = {"formats": ["csr"], "knobs": {"warps": [1, 2, 8], "unroll": [1, 8], "stage": [True]}}
    job = bundle.add_search("m", workload, Pin(), 6, space=space)
    faults = [
        ("crash", "__syncwarp(", "*(volatile int*)8 = 0; __syncwarp("),
        ("crash", "__syncwarp(", "if (threadIdx.x) __syncwarp("),
        ("wrong", "__syncwarp(", "(void)("),
        ("crash", "__syncwarp(", "does not compile("),
    ]
    for config, (_, old, new) in zip(job.candidates, faults, strict=False):
        file = bundle.folder / "kernels" / f"{CudaPlan.of(workload, config).spec.digest}.cu"
        file.write_text(file.read_text().replace(old, new))
    for op in ("transpose", "softmax"):
        bundle.add_checks("m", other := workload_for(op), [with_defaults({"longest": 4}, other)])
    done = run(bundle.folder)
    assert (done.returncode, done.stdout.count("FAILED")) == (1, 4)
    assert "Kernels: 5 ok, 3 crash, 1 wrong" in done.stdout
    import_results(db, bundle.folder / "results.jsonl")
    assert [trial["status"] for trial in logged(db, "trials")] == ["ok", *(f[0] for f in faults), "ok", "ok"]
    late = run(bundle.folder, "--minutes", "0")
    assert (late.returncode, "time is up" in late.stdout) == (1, True)


@pytest.mark.usefixtures("stand_in")
def test_a_bundle_for_another_gpu_is_refused(tmp_path):
    done = run(Bundle(tmp_path / "b", "sm_80").folder)
    assert (done.returncode, "--arch sm_90" in done.stderr) == (2, True)
    for folder, cause in ((tmp_path / "b", "another arch"), (tmp_path, "other files")):
        with pytest.raises(asp.InputError, match=cause):
            Bundle(folder, "sm_90")


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize(("module", "package"), [("scipy", "scipy"), ("ml_dtypes", "ml-dtypes")])
def test_a_missing_package_is_named_at_the_start(tmp_path, module, package):
    bundle, workload = Bundle(tmp_path / "b", "sm_90"), workload_for("spmv", dtype="bfloat16")
    bundle.add_checks("m", workload, [default_config(workload)])
    (bundle.folder / f"{module}.py").write_text("raise ImportError('not on this machine')")
    done = run(bundle.folder)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert f"{package} (not on this machine)" in done.stderr


@pytest.fixture
def results():
    events, workload = [RESULTS_HEADER], workload_for("spmv")
    journal, config = Journal(events.append, workload, 1), default_config(workload)
    journal.add_workload("m")
    journal.add_trial(config, Result("ok", 2.0, 1.0))
    journal.add_runoff({config: 2.0}, {"default": 2.0})
    return "".join(f"{json.dumps(event)}\n" for event in events)


@pytest.mark.parametrize(
    ("change", "runoffs"),
    [
        (lambda t: "\ufeff" + t.replace("\n", "\r\n\r\n"), 1),
        (str.rstrip, 1),
        (lambda t: t * 2, 1),
        (lambda t: t[:-9], 0),
    ],
)
def test_results_as_they_arrive(db, tmp_path, results, change, runoffs):
    (file := tmp_path / "r").write_text(change(results))
    added, cut_off = import_results(db, file)
    assert (added["trial"], added["runoff"], cut_off) == (1, runoffs, not runoffs)


def test_the_import_command(tmp_path, results):
    (file := tmp_path / "r").write_text(results)
    assert json.loads(cli("db", "import", file, "--json").stdout) == {
        "workloads": 1,
        "trials": 1,
        "runoffs": 1,
    }


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('results": 1', 'results": 2', "line 1: a results file of this version"),
        ("any GPU", "my GPU", "line 2: .*digest"),
        ('"warps": ', '"warps": 5', "line 3: warps must be"),
        ('"seconds": 2.0, "ratio"', '"seconds": -2.0, "ratio"', "line 3: a time"),
        ('"generator": 1', '"generator": "1"', "line 3: a trial must have"),
        ('"finalists": [', '"finalists": [1, ', "line 4"),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_added(db, tmp_path, results, old, new, cause):
    (file := tmp_path / "r").write_text(results.replace(old, new))
    with pytest.raises(asp.InputError, match=cause):
        import_results(db, file)
    assert not db.exists()


@pytest.mark.usefixtures("stand_in")
def test_the_checking_folders_timings_run():
    script = Path(__file__).parents[1] / "experiments" / "gpu_check" / "timings.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Epoch") == 2
