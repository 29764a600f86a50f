import json
import os
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from support import COMMAND, cli, logged, run_cli, run_python

import autosparse as asp
from autosparse.api.request import KernelRequest
from autosparse.measure.result import Result
from autosparse.records.writer import journal_in


def test_inspect():
    data = json.loads(cli("inspect", "gen:stencil:side=200", "--json").stdout)
    assert (data["rows"], data["cols"], data["nnz"]) == (40000, 40000, 199200)
    spmv, spmm, *_ = data["predictions"]
    assert (spmv["op"], spmm["op"], len(spmv["drivers"])) == ("spmv", "spmm", 3)
    format_in_words = {"dia": "diagonal strips", "window": "in windows"}[spmv["format"]]  # either suits it
    words = run_cli("inspect", "gen:stencil:side=200").stdout
    assert all(phrase in words for phrase in ("40,000 x 40,000", "│██", format_in_words, *spmv["drivers"]))


@pytest.mark.parametrize(
    ("args", "call"),
    [
        ("--op spmv", "spmv float32"),
        ("--op softmax", "softmax float32"),
        ("--op spmm", "spmm width 64 float32"),
        ("--op solve_triangular", "solve_triangular float32"),
        ("--op gspmm --width 8 --param reduce=mean", "gspmm(reduce=mean) width 8 float32"),
    ],
)
def test_inspect_one_operator(args, call):
    [prediction] = json.loads(run_cli("inspect", "gen:fem:side=4", *args.split(), "--json").stdout)[
        "predictions"
    ]
    assert prediction["call"] == call


def test_best_names_a_near_miss(db):
    for op, width, dtype in [("spmv", None, "float32"), ("spmm", 8, "float64"), ("spmm", 4, "float32")]:
        A = asp.load("gen:fem:side=3")
        journal = journal_in(
            db, KernelRequest.of(op, A, width=width, dtype=dtype, format=None, params={}).workload, 1
        )
        journal.add_workload("m")
        journal.add_trial(asp.Config(), Result("ok", 1.0, 1.0))
    flags = ["--op", "spmm", "--width", 8, "--dtype", "float32"]
    assert (
        "The matrix has spmm width 8 float64 (csr), spmm width 4"
        in run_cli("best", "gen:fem:side=3", *flags).stderr
    )
    assert run_cli("best", "gen:fem:side=4", *flags).stderr.endswith("matches.\n")


def test_a_file_is_tuned_with_the_traits_of_its_own_values(tmp_path):
    S = asp.load("gen:fem:side=3").to_scipy()
    scipy.io.mmwrite(tmp_path / "any.mtx", S)
    scipy.io.mmwrite(tmp_path / "counts.mtx", (4 * S).ceil())
    tuned = json.loads(cli("tune", tmp_path, "--op", "spmv", "--trials", 1, "--json").stdout)
    assert [record["params"] for record in tuned] == [{}, {"value traits": "int8"}]


def test_tune_then_best(tmp_path):
    path = tmp_path / "[bold]m :smile:.mtx"
    scipy.io.mmwrite(path, asp.load("gen:rmat:scale=7").to_scipy())
    tuned = json.loads(cli("tune", path, "gen:fem:side=3", "--width", 8, "--trials", 3, "--json").stdout)
    assert [(record["op"], record["trials"]) for record in tuned] == [("spmm", 3)] * 2
    [found] = json.loads(run_cli("best", path, "--json").stdout)
    assert found.items() <= tuned[0].items()
    assert (
        run_cli("best", path, "--threads", 77, "--json").stdout
        == run_cli("best", "--op", "spmv", "--json").stdout
        == "[]\n"
    )
    assert path.name in run_cli("best").stdout
    words = cli("tune", path, "--op", "spmv", "--trials", 2, "--format", "sell").stdout
    assert all(
        phrase in words
        for phrase in (
            path.name,
            "sliced ELL",
            "x the default",
            "x SciPy",
            "2 trials",
            "over the predicted kernel",
            "over SciPy",
        )
    )


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("inspect missing.mtx", "No such file"),
        ("inspect gen:fem --param reduce=max", "needs --op"),
        ("tune gen:fem --op gspmm --param reduce=median", "reduce must be"),
        ("tune missing.mtx --op spmv --json", "No such file"),
        ("tune gen:fem --op spmv --sampler grid", "sampler must be"),
        ("best --where size<3", "where must"),
        ("train", "no trials"),
        ("report", "no record"),
        ("tune gen:fem --width many", "--width"),
        ("tune gen:fem --op spmv --param reduce=max", "no parameter"),
        ("tune gen:fem --op spmv --target tpu", "unknown target"),
        ("tune gen:fem --op spmv --arch sm_90", "--bundle"),
        ("db import missing.jsonl", "No such file"),
        ("best --format coo", "unknown format"),
        ("polish", "polish"),
    ],
)
def test_bad_input_exits_2_with_one_line(args, cause):
    done = run_cli(*args.split())
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr


@pytest.mark.parametrize(("args", "also_spared"), [("--help", "numpy"), ("best", "alembic")])
def test_quick_commands_import_nothing_slow(args, also_spared):
    code = """
        import atexit, sys
        atexit.register(lambda: print(*sys.modules))
        from autosparse.cli import main
        main()
    """
    assert not {"tvm", "torch", "optuna", "xgboost", also_spared} & set(run_python(code, args).stdout.split())


def is_running(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and status.read_text().split()[2] != "Z"


@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_run_loses_nothing_and_goes_on(db, how, status):
    args = ["tune", "gen:fem:side=4", "--op", "spmv"]
    command = [*COMMAND, *args, "--budget", "150"]
    restore = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job's is ignored
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=restore) as process:
        assert "trial 1" in process.stderr.readline()
        while len(before := logged(db, "trials")) < 3:
            time.sleep(0.05)
        [worker] = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        os.kill(process.pid, how)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == status
    assert len(json.loads(run_cli("best", "--json").stdout)) == 1
    assert cli(*args, "--trials", 2).returncode == 0
    after = logged(db, "trials")
    assert after[: len(before)] == before
    assert len({trial["config"] for trial in after}) == len(after) >= len(before) + 2
    assert not is_running(worker)


def test_an_operator_with_parameters():
    args = (
        "gen:fem:side=3",
        "--op",
        "gspmm",
        "--width",
        8,
        "--param",
        "reduce=max",
        "--param",
        "E=1",
        "--json",
    )
    [tuned] = json.loads(cli("tune", *args, "--trials", 2).stdout)
    assert tuned["params"] == {"message": "mul", "reduce": "max", "E": [1]}
    assert asp.best("gspmm", asp.load(args[0]), width=8, reduce="max", E=1).config == tuned["config"]
    assert [record["config"] for record in json.loads(run_cli("best", *args).stdout)] == [tuned["config"]]
    assert run_cli("best", "--param", "reduce=min", "--json").stdout == "[]\n"


@pytest.mark.parametrize(
    ("op", "params"), [("attention", {"heads": 4}), ("linear", {"bias": True}), ("softmax", {"heads": 2})]
)
def test_best_takes_the_flags_of_tune(db, op, params):
    workload = KernelRequest.of(op, np.eye(3), width=8, dtype=None, format=None, params=params).workload
    journal = journal_in(db, workload, 1)
    journal.add_workload("m")
    journal.add_trial(asp.Config(), Result("ok", 1.0, 1.0))
    [setting] = (f"{name}={value}" for name, value in params.items())
    for width in (["--width", 8], []):
        assert len(json.loads(run_cli("best", "--op", op, *width, "--param", setting, "--json").stdout)) == 1
