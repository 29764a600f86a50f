"""Tuning from end to end, with a real worker."""

import math
import time
from types import SimpleNamespace

import faults
import numpy as np
import pytest
from cases import CASES, assert_result
from support import assert_product, logged, random_matrix, run_python, workload_of

import autosparse as asp
from autosparse.api.request import KernelRequest
from autosparse.backends.defaults import default_config, with_defaults
from autosparse.measure.limits import Limits
from autosparse.measure.result import Result
from autosparse.measure.worker import Worker, WorkerFailure
from autosparse.model.cost import CostModel
from autosparse.ops import OPERATORS
from autosparse.records.writer import journal_in
from autosparse.schedule.pin import Pin
from autosparse.search.runner import LocalRunner
from autosparse.search.study import Study
from autosparse.search.tuner import Tuner

NAME = "gen:fem:side=4"


def test_tune_log_and_serve_in_a_new_process(db):
    A = asp.load(NAME)
    kernel = asp.tune("spmm", A, width=24, trials=6)
    X = np.random.default_rng(0).random((A.shape[1], 24), np.float32)
    assert_product(kernel(X), A, X)
    trials, finalists = logged(db, "trials"), logged(db, "finalists")
    assert [trial["status"] for trial in trials] == ["ok"] * 6
    assert trials[0]["config"] == asp.compile("spmm", A, width=24, config="default").config
    assert trials[0]["config"] in [finalist["config"] for finalist in finalists]
    record = asp.best("spmm", A, width=24)
    assert kernel.config == record.config == min(finalists, key=lambda row: row["seconds"])["config"]
    assert record.baselines.keys() == {"default", "scipy"}
    code = f"""
        import autosparse as asp
        kernel = asp.compile("spmm", asp.load({NAME!r}), width=24)
        print(kernel.origin, kernel.config)
    """
    assert run_python(code).stdout == f"measured {kernel.config}\n"


def test_a_second_run_goes_on_in_a_changed_space(db, tmp_path):
    space = tmp_path / "space.toml"
    for values in ("[2, 3]", "[3, 5, 6]"):
        space.write_text(f'formats = ["csr"]\n[knobs]\nchunks = {values}')
        asp.tune("spmv", asp.load(NAME), trials=10, space=space)
    assert sorted(trial["config"]["chunks"] for trial in logged(db, "trials")) == [1, 2, 3, 5, 6]


def test_a_pinned_run_defends_the_standing_winner(db):
    A = asp.load(NAME)
    standing = asp.tune("spmv", A, trials=4).config
    assert asp.tune("spmv", A, trials=2, format="ell").config.format == "ell"
    assert {trial["format"] for trial in logged(db, "trials")[4:]} == {"ell"}
    finalists = logged(db, "finalists")
    assert standing in [row["config"] for row in finalists if row["runoff_id"] == finalists[-1]["runoff_id"]]


def test_failures_are_logged_and_the_search_goes_on(db, tmp_path, monkeypatch):
    monkeypatch.setattr("autosparse.measure.limits._LEAST_PATIENCE", 8)
    monkeypatch.setattr("autosparse.measure.limits._PATIENCE_PER_SETUP", 0)
    (tmp_path / "space.toml").write_text('formats = ["csr"]\n[knobs]\nchunks = [2, 3, 5, 6, 7, 9]')
    tuner = Tuner(workload_of(asp.load(NAME)), Pin(), space=tmp_path / "space.toml", bench=faults.FaultyBench)
    with LocalRunner() as worker:
        outcome = tuner.run(worker, Limits(time.monotonic(), None, 10))
    statuses = {trial["config"]["chunks"]: trial["status"] for trial in logged(db, "trials")}
    assert statuses == faults.FAULTS | {1: "ok", 7: "ok"}
    assert (outcome.failures, outcome.record.config["chunks"] in (1, 7)) == (5, True)


@pytest.mark.parametrize("chunks", [2, 5])
def test_a_standing_winner_that_now_fails_is_dropped(db, chunks):
    A = asp.load(NAME)
    workload = workload_of(A)
    broken = with_defaults({"chunks": chunks}, workload)
    writer = journal_in(db, workload, 0)
    writer.add_workload("")
    writer.add_runoff({broken: 1e-9}, {})
    assert asp.best("spmv", A).config == broken
    with LocalRunner() as worker:
        Tuner(workload, Pin(), bench=faults.FaultyBench).run(worker, Limits(time.monotonic(), None, 1))
    assert [trial["status"] for trial in logged(db, "trials")] == ["ok", faults.FAULTS[chunks]]
    assert asp.best("spmv", A).config != broken


class FakeWorker:
    """Answers at once, and moves a fake clock on by what each call would have taken."""

    def __init__(self, trial_seconds, hang_at):
        self.now, self.trial_seconds, self.hang_at, self.is_alive = 0.0, trial_seconds, hang_at, True

    def host(self, make_bench):
        self.default = default_config(make_bench.args[0])

    def reserve(self, workload):
        return True

    def release(self):
        pass

    attempt, patience = Worker.attempt, None

    def call(self, method, *args, timeout=None):
        self.now += 0 if self.is_alive else 4.5
        self.is_alive = True
        if method == "trial" and self.now > self.hang_at:
            self.now, self.is_alive, self.hang_at = self.now + timeout, False, math.inf
            raise WorkerFailure("timeout", "")
        if method == "runoff":
            self.now += args[1]
            return dict.fromkeys([*args[0], self.default], 1.0)
        self.now += self.trial_seconds if method == "trial" else 0.01
        return {"default": 1.0, "scipy": 2.0} if method == "baselines" else Result("ok", 0.9, 0.9)


@pytest.mark.parametrize(("budget", "trial_seconds"), [(5, 0.2), (20, 0.4), (20, 3), (100, 2)])
@pytest.mark.parametrize("hang_at", [math.inf, 0.2, 0.8])
def test_the_budget_is_kept(budget, trial_seconds, hang_at, monkeypatch):
    monkeypatch.setattr(Study, "expects_gain", True)
    worker = FakeWorker(trial_seconds, hang_at * budget)
    monkeypatch.setattr("autosparse.measure.limits.time", SimpleNamespace(monotonic=lambda: worker.now))
    outcome = Tuner(workload_of(asp.load(NAME), 32), Pin()).run(worker, Limits(0.0, budget, None))
    assert outcome.seconds <= 1.1 * budget
    assert outcome.seconds >= 0.9 * budget or hang_at < 1


@pytest.mark.parametrize(("sampler", "untuned"), [("model", "predicted"), ("random", "default")])
def test_repayment_is_over_what_the_user_would_otherwise_get(sampler, untuned, monkeypatch):
    class Timed(FakeWorker):
        def call(self, method, *args, timeout=None):
            if method == "runoff":
                return {config: 0.75 if config == predicted else 0.5 for config in args[0][::-1]} | {
                    self.default: 1.0
                }
            return super().call(method, *args)

    A, worker = asp.load("gen:stencil:side=200"), Timed(1, math.inf)
    predicted = asp.compile("spmv", A).config
    monkeypatch.setattr("autosparse.measure.limits.time", SimpleNamespace(monotonic=lambda: worker.now))
    outcome = Tuner(workload_of(A), Pin(), sampler=sampler).run(worker, Limits(0.0, None, 4))
    saved = {"predicted": 0.25, "default": 0.5, "scipy": 1.5}
    assert outcome.calls_to_repay == {
        name: int(outcome.seconds / saved[name]) + 1 for name in (untuned, "scipy")
    }
    assert outcome.to_json()["calls_to_repay"] == outcome.calls_to_repay[untuned]


@pytest.mark.parametrize(("trials", "expected"), [(None, range(20, 90)), (100, [100])])
def test_a_search_without_gain_stops_unless_trials_are_asked_for(trials, expected, monkeypatch):
    monkeypatch.setattr(
        "autosparse.model.files.current", lambda *_: CostModel()
    )  # blank, so it promises no gain itself
    worker = FakeWorker(0.1, math.inf)
    monkeypatch.setattr("autosparse.measure.limits.time", SimpleNamespace(monotonic=lambda: worker.now))
    assert (
        Tuner(workload_of(asp.load(NAME), 32), Pin()).run(worker, Limits(0.0, 40, trials)).trials in expected
    )


def test_a_matrix_without_entries():
    kernel = asp.tune("spmm", np.zeros((4, 3), np.float32), width=2, trials=8)
    assert kernel(np.ones((3, 2), np.float32)).tolist() == [[0, 0]] * 4


@pytest.mark.parametrize(
    "limits", [{"budget": 0}, {"budget": float("nan")}, {"trials": 0}, {"trials": 1.5}, {"seed": -1}]
)
def test_bad_limits(limits):
    with pytest.raises(asp.InputError, match=next(iter(limits))):
        asp.tune("spmv", np.eye(2), **limits)


def test_every_operator_is_tuned_logged_and_served(db):
    rng = np.random.default_rng(0)
    cases = {case.op: case for case in CASES}
    with LocalRunner() as worker:
        for op in list(OPERATORS):
            A, arguments = random_matrix(rng, 60, 50, 900), {}
            if op == "solve_triangular":
                A, arguments = random_matrix(rng, 60, 60, 900), {"unit_diagonal": True}
            if case := cases.get(op):
                A, arguments = case.tensor(A, rng, "float32"), case.declared() | case.params
            params = {name: value for name, value in arguments.items() if name != "width"}
            job = KernelRequest.of(
                op, A, width=arguments.get("width"), dtype=None, format=None, params=params
            )
            outcome = Tuner(job.workload, job.pin).run(worker, Limits(time.monotonic(), None, 3))
            kernel = asp.compile(op, A, **arguments)
            assert (outcome.failures, outcome.trials, kernel.origin) == (0, 3, "measured")
            assert kernel.config == asp.best(op, A, **arguments).config
            if case:
                operands = case.operands(A, rng, "float32")
                assert_result(kernel(*operands), case, A, operands)
    assert {row["op"] for row in logged(db, "workloads")} == set(OPERATORS)


def test_a_kernel_for_any_width_has_a_record_of_its_own():
    A = asp.load(NAME)
    kernel, X = asp.tune("spmm", A, trials=3), np.ones((A.shape[1], 5), np.float32)
    assert_product(kernel(X), A, X)
    assert (asp.best("spmm", A).width, asp.best("spmm", A, width=64)) == (None, None)
