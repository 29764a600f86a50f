"""Listing, merging, exporting and pruning, and the report."""

import csv
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from services import require
from support import execute, log_trials, logged, random_matrix, run_cli, workload_of

import autosparse as asp
from autosparse.api.request import KernelRequest
from autosparse.backends.defaults import default_config
from autosparse.measure.result import Result
from autosparse.records.writer import journal_in

REFERENCE = Path(__file__).parents[1] / "results.db"
NASTY = '=cmd|"/c calc"!A1 <script>window.hacked = 1</script>\x1b[31m.mtx'
SMALL, LARGE = (random_matrix(np.random.default_rng(0), *size) for size in ((30, 20, 200), (300, 200, 900)))


@pytest.fixture
def filled(log):
    log_trials(log, workload_of(SMALL), NASTY)
    journal, (csr, _, sell) = log_trials(log, workload_of(LARGE, 8), "large.mtx")
    journal.add_runoff({sell: 0.5, csr: 2.0}, {"default": 2.0, "scipy": 4.0})
    return log


def names(**filters):
    return [record.matrix[:5] for record in asp.query(**filters)]


def test_filters(filled):
    assert (
        sorted(names()) == sorted(names(device=asp.query()[0].device[2:9].swapcase())) == ["=cmd|", "large"]
    )
    assert (
        names(op="spmm") == names(A=LARGE) == names(name="l*.mtx") == names(where="density<0.1") == ["large"]
    )
    assert names(where=["100 <= nnz < 900", "rows=30"]) == names(op="spmv", dtype="float32") == ["=cmd|"]
    assert names(device="H100") == names(A=LARGE, threads=77) == names(format="dia") == names(width=9) == []
    assert [record.seconds for record in asp.query(LARGE, format="bsr")] == [1.0]
    for wrong in ("density", "size<3", "1<2", "nnz<", "nnz<1; drop table trials"):
        with pytest.raises(asp.InputError, match="where must"):
            asp.query(where=wrong)


def test_trials_and_failures(filled):
    assert [trial.format for trial in asp.trials(SMALL)] == ["csr", "bsr", "sell", "csr"]
    [failure] = json.loads(run_cli("best", "--name", "large.mtx", "--failures", "--json").stdout)
    assert (failure["status"], failure["seconds"], failure["created"][-6:]) == ("wrong", None, "+00:00")
    assert run_cli("best", "--trials").stdout.count("\n") == 2 + 8


def test_names_stay_text(filled):
    rows = list(csv.DictReader(io.StringIO(run_cli("best", "--op", "spmv", "--csv").stdout)))
    assert [(row["matrix"], json.loads(row["config"])["format"]) for row in rows] == [
        ("'" + NASTY.replace("\x1b", "?"), "bsr")
    ]
    assert "\x1b" not in run_cli("best").stdout + repr(asp.query()) + repr(list(asp.trials()))
    assert repr(asp.query(LARGE)[0]).startswith(
        "<Record large.mtx, spmm width 8 float32: 500 ms, 4.00x the default"
    )


def test_the_view_agrees_with_the_query(filled):
    journal, (_, bsr, _) = log_trials(filled, workload_of(SMALL, 4), "failed since")
    journal.add_runoff({bsr: 1.0}, {})
    journal.add_trial(bsr, Result("crash"))
    in_sql = {row["workload_id"]: (row["config"], row["seconds"]) for row in logged(filled, "best_configs")}
    assert in_sql == {record.id: (record.config, record.seconds) for record in asp.query()}
    assert len(in_sql) == 3


@pytest.mark.parametrize(
    ("op", "width", "params"),
    [
        ("spmv", None, {}),
        ("attention", 8, {"heads": 2}),
        ("linear", None, {"bias": True, "relu": True}),
        ("gspmm", 4, {"reduce": "max", "E": 1}),
        ("softmax", None, {"heads": 2}),
    ],
)
def test_source_is_made_from_the_log_alone(db, op, width, params):
    from autosparse.backends.cpu.codegen.kernel import generate
    from autosparse.backends.cpu.plan import CpuPlan

    workload = KernelRequest.of(
        op, SMALL.to_scipy(), width=width, dtype=None, format=None, params=params
    ).workload
    journal, config = journal_in(db, workload, 1), default_config(workload)
    journal.add_workload("m")
    journal.add_runoff({config: 1.0}, {})
    texts = (
        run_cli("best", "--source").stdout,
        generate(CpuPlan.of(workload, config).spec)["task"].script() + "\n",
    )
    printed, expected = (re.sub(r"\bv(_\d+)?\b", "v", text) for text in texts)  # TVM numbers them at random
    assert printed == expected


def contents(db):
    return asp.query(db=db), asp.trials(db=db), logged(db, "devices")


def test_merging_and_exporting_keep_everything_once(filled, tmp_path):
    merged, imported, file = tmp_path / "merged.db", tmp_path / "imported.db", tmp_path / "log.jsonl"
    everything, nothing = (
        {"workloads": 2, "trials": 8, "runoffs": 1},
        {"workloads": 0, "trials": 0, "runoffs": 0},
    )
    assert json.loads(run_cli("db", "export", "-o", file, "--json").stdout) == everything
    for args in (("merge", filled, "--db", merged), ("import", file, "--db", imported)):
        assert [json.loads(run_cli("db", *args, "--json").stdout) for _ in range(2)] == [everything, nothing]
    assert contents(merged) == contents(imported) == contents(filled)
    assert json.loads(run_cli("db", "merge", merged, filled, "--json").stdout) == nothing
    assert run_cli("db", "merge", tmp_path / "typo.db").returncode == 2


def test_no_output_is_written_over_the_log(db):
    log_trials(db, workload_of(SMALL), "m")
    before = db.read_bytes()
    assert [
        run_cli(*command, "-o", db).returncode for command in (["report"], ["db", "export"], ["train"])
    ] == [2] * 3
    (other := db.with_name("other.db")).write_bytes(before)
    assert run_cli("db", "export", "-o", other).returncode == 2
    assert db.read_bytes() == other.read_bytes() == before


def test_pruning(filled):
    journal, (_, bsr, _) = log_trials(filled, workload_of(SMALL, 4), "third")
    journal.add_trial(bsr.replace(chunks=9), Result("ok", 9.0, 3.0))
    before = [asp.query(format=format) for format in (None, "csr", "bsr", "sell")]
    for refused in ([], ["--drop"], ["--drop", "--keep", 1]):
        assert run_cli("db", "prune", *refused).returncode == 2
    assert "0 trials" in run_cli("db", "prune", "--keep", 0, "--older-than", 1).stdout
    assert "3 workloads" in run_cli("db", "prune", "--drop", "--name", "*", "--dry-run").stdout
    assert " 1 trials" in run_cli("db", "prune", "--keep", 0).stdout
    assert [asp.query(format=format) for format in (None, "csr", "bsr", "sell")] == before
    assert (
        "1 workloads, 4 trials and 1 run-offs"
        in run_cli("db", "prune", "--drop", "--where", "nnz>500").stdout
    )
    assert (sorted(names()), logged(filled, "finalists")) == (["=cmd|", "third"], [])


@pytest.mark.parametrize(
    "change",
    [
        "features = '[]'",
        'features = \'{"rows": "<b>"}\'',
        "params = '3'",
        "baselines = '{\"default\": 0}'",
        "thumbnail = '[[\"<b>\"], 3]', row_histogram = '{}'",
    ],
)
def test_a_damaged_workload_hides_no_other(filled, tmp_path, change):
    execute(filled, f"update workloads set {change} where op = 'spmv'")
    assert "large" in names()
    assert run_cli("report", "-o", tmp_path / "r.html").returncode == 0
    assert asp.compile("spmv", LARGE).origin == "predicted"


def test_the_report_in_a_browser(db, tmp_path):
    from playwright.sync_api import sync_playwright

    chromium = require(shutil.which("chromium"), "Chromium")
    shutil.copy(REFERENCE, db)
    log_trials(db, workload_of(SMALL), NASTY)
    count = json.loads(run_cli("report", "-o", file := tmp_path / "report.html", "--json").stdout)[
        "workloads"
    ]
    assert count > 500
    with sync_playwright() as playwright:
        page, events = playwright.chromium.launch(executable_path=chromium).new_page(offline=True), []
        for event in ("request", "pageerror", "console"):
            page.on(event, lambda what: events.append(getattr(what, "url", what)))
        page.goto(file.as_uri())
        assert page.locator("details").count() == page.locator("#overview circle").count() == count
        assert page.locator("details svg").count() == 4 * count
        assert page.locator(".line.note span").last.text_content().startswith("Over SciPy")
        page.fill("#filter", "HACKED spmv")
        assert page.locator("details:not([hidden]) summary b").all_text_contents() == [NASTY]
        page.locator("#overview circle").first.dispatch_event("click")
        page.locator("details[open] svg.pattern").wait_for()
        assert (page.evaluate("window.hacked"), events) == (None, [file.as_uri()])
