"""The cost model: its training, its files, and the dispatch that uses it."""

import json
import math
import os
import sqlite3
import time
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import xgboost
from hypothesis import given, settings
from hypothesis import strategies as st
from replay import OPS, Replay
from support import assert_product, matrices, run_cli, workload_of

import autosparse as asp
from autosparse.backends.cpu.effort import break_even
from autosparse.backends.defaults import default_config
from autosparse.backends.space import Space
from autosparse.measure.result import Result
from autosparse.model import files
from autosparse.model.cost import CostModel
from autosparse.model.inputs import inputs_of
from autosparse.model.prediction import Prediction, Predictor
from autosparse.records import histories
from autosparse.records.cases import Case, History
from autosparse.records.writer import journal_in
from autosparse.schedule.pin import Pin
from autosparse.search.study import Study

REFERENCE = Path(__file__).parents[1] / "results.db"
BLOCKS = "gen:fem:side=9,block=4"


def predictor(replay, model=None, workload=None):
    workload = workload or replay.workload
    return Predictor(model or files.shipped(), workload, Space(workload, Pin(), replay.space))


def small_model(replay):
    """Train a model on the recorded timings alone, often enough that their device is familiar."""
    return CostModel().trained_on([History(Case.of(replay.workload), replay.ratios)] * 3)


def install_a_model_that_likes(format, *workloads):
    """Make the user's own model one that has seen only this format run fast."""
    examples = []
    for workload in workloads:
        ratios = {config: 0.3 if config.format == format else 1.0 for config in candidates(workload, format)}
        examples.append(History(Case.of(workload), ratios))
    model = CostModel().trained_on(examples * 3)
    Path(os.environ["AUTOSPARSE_MODEL"]).write_bytes(model.to_bytes())


def candidates(workload, format):
    """Return the usual configs of each format, and those near the ones of this format."""
    space = Space(workload, Pin())
    starts = Predictor(CostModel(), workload, space).starts
    near = [other for start in starts if start.format == format for other in space.neighbours(start)]
    return [*starts, *near][:90]


def log_a_machine_that_likes_bsr(db):
    """Log four matrices like gen:stencil:side=120, on which only BSR is fast."""
    for side in (100, 110, 130, 140):
        workload = workload_of(asp.load(f"gen:stencil:side={side}"))
        journal = journal_in(db, workload, 1)
        journal.add_workload("")
        for config in candidates(workload, "bsr"):
            journal.add_trial(config, Result("ok", 1.0, 0.3 if config.format == "bsr" else 1.0))


def test_the_reference_log_lists_its_records_and_is_behind_the_shipped_model():
    before = REFERENCE.stat()
    records = json.loads(run_cli("best", "--db", REFERENCE, "--json").stdout)
    assert len({record["matrix"] for record in records if record["matrix"].startswith("gen:")}) >= 150
    assert all(record["device"] for record in records)
    assert 0.95 * len(records) < len(files.shipped().seen) <= len(records)
    assert (before.st_size < 15e6, REFERENCE.stat().st_mtime_ns) == (True, before.st_mtime_ns)


@pytest.mark.parametrize("op", OPS)
def test_it_picks_well_for_a_matrix_that_it_has_not_seen(op):
    replay = Replay(op)
    assert (
        replay.share(predictor(replay).best().config) >= 0.8 > replay.share(default_config(replay.workload))
    )


def test_it_learns_the_order_whatever_a_workloads_level():
    replay = Replay("spmv")
    case, configs = Case.of(replay.workload), list(replay.ratios)
    examples = [
        History(case, {c: level * replay.ratios[c] for c in configs[n::3]})
        for n, level in enumerate((0.01, 9))
    ]
    scores = CostModel().trained_on(examples * 20).scores(case, unseen := configs[2::3])
    assert np.corrcoef(scores, np.log([replay.ratios[config] for config in unseen]))[0, 1] > 0.8


@dataclass(frozen=True)
class Hopeful(CostModel):
    gain: float = 1.12

    def scores(self, case, configs):
        return np.array([0 if config.format == "csr" else -math.log(self.gain) for config in configs])


def test_a_slight_gain_is_taken_only_on_a_familiar_device():
    replay = Replay("spmv")
    model = Hopeful(None, small_model(replay).seen)
    other = replace(replay.workload, device=replace(replay.workload.device, name="another CPU"))
    assert predictor(replay, model).best().config.format != "csr"
    assert predictor(replay, model, other).best().config == default_config(other)


@pytest.mark.parametrize("threads", [2, 64])
def test_a_clear_gain_is_taken_on_an_unfamiliar_device(threads):
    replay = Replay("spmv")
    other = replace(
        replay.workload, device=replace(replay.workload.device, name="another CPU"), threads=threads
    )
    config = Predictor(small_model(replay), other, Space(other, Pin())).best().config
    fastest = min(replay.ratios, key=replay.ratios.get)
    assert config.format == fastest.format != default_config(other).format
    assert config["threads"] == threads


def test_a_gain_within_the_margin_is_measured_but_not_predicted():
    replay = Replay("spmv")
    doubtful = predictor(replay, Hopeful(None, small_model(replay).seen, gain=1.06))
    assert doubtful.best() == Prediction(default_config(replay.workload), 1)
    assert doubtful.drivers(doubtful.best().config) == {}
    study = Study.resumed(replay.workload, Pin(), None, space=replay.space, model=doubtful.model)
    assert study.ask() == doubtful.top_ranked() != doubtful.best().config


@dataclass(frozen=True)
class Fond(CostModel):
    knob: str = ""
    value: object = None
    gain: float = 2.0

    def scores(self, case, configs):
        return -math.log(self.gain) * np.array([config.get(self.knob) == self.value for config in configs])


def fond_choice(workload, *fondness):
    model = Fond(None, small_model(Replay(workload.op.name)).seen, *fondness)
    return Predictor(model, workload, Space(workload, Pin())).best().config


def test_threads_change_only_on_a_familiar_device():
    workload = Replay("spmv").workload
    other = replace(workload, device=replace(workload.device, name="another CPU"))
    assert [fond_choice(each, "threads", 1)["threads"] for each in (workload, other)] == [1, 2]


def test_a_matrix_that_repays_no_second_thread_gets_none():
    workload = workload_of(asp.load("gen:stencil:side=10"), threads=2)
    assert default_config(workload)["threads"] == 1
    seen = CostModel().trained_on([History(Case.of(workload), Replay("spmv").ratios)] * 3).seen
    model = Fond(None, seen, "threads", 2)
    assert model.is_familiar(Case.of(workload))
    assert Predictor(model, workload, Space(workload, Pin())).best().config["threads"] == 1


def test_a_workload_that_is_learnt_again_counts_once():
    replay = Replay("spmv")
    history, model = History(Case.of(replay.workload), replay.ratios), CostModel()
    for _ in range(3):
        model = CostModel.from_bytes(model.trained_on([history]).to_bytes())
    assert (len(model.seen), model.is_familiar(history.case)) == (1, False)


def test_a_fresh_model_names_what_it_predicts(db):
    log_a_machine_that_likes_bsr(db)
    assert "It predicts spmv." in run_cli("train", "--fresh").stdout


def test_streaming_stores_must_promise_more():
    workload = replace(Replay("spmm").workload, pattern=asp.load("gen:stencil:side=150").pattern)
    assert fond_choice(workload, "unroll", 2, 1.11)["unroll"] == 2
    assert [fond_choice(workload, "stream", True, gain)["stream"] for gain in (1.11, 1.2)] == [False, True]


def test_panels_spare_misses_where_long_rows_share_columns():
    A = asp.load("gen:pruned:rows=100,cols=40000,sparsity=0.8")
    workload = replace(Replay("spmm").workload, pattern=A.pattern)
    default = default_config(workload).replace(chunks=1)
    whole, cut = (inputs_of(Case.of(workload), default.replace(panel_kib=kib)) for kib in (0, 512))
    assert whole["L2 misses per entry"] > 0.9
    assert cut["L2 misses per entry"] == pytest.approx(2 * 40000 / A.nnz)  # once for each thread


def test_a_large_graph_is_prefetched_from_afar():
    workload = replace(Replay("spmm").workload, pattern=asp.load("gen:social:nodes=300000,degree=4").pattern)
    starts = Predictor(CostModel(), workload, Space(workload, Pin())).starts
    assert max(config["prefetch"] for config in starts) * 128 * 4 >= 16384


def test_the_users_own_measurements_change_predictions(db):
    A = asp.load("gen:stencil:side=120")
    install_a_model_that_likes("sell", workload_of(A))
    assert asp.compile("spmv", A).config.format == "sell"
    log_a_machine_that_likes_bsr(db)
    assert asp.compile("spmv", A).config.format == "bsr"
    for fresh in ([], ["--fresh"]):
        assert json.loads(run_cli("train", "--json", *fresh).stdout)["workloads"] == 4
        assert asp.compile("spmv", A, db=db.with_name("none.db")).config.format == "bsr"
    assert xgboost.Booster(model_file=os.environ["AUTOSPARSE_MODEL"]).num_boosted_rounds() > 0
    assert asp.compile("spmm", A, width=8, db=db.with_name("none.db")).origin == "default"  # it saw only SpMV


def test_a_log_without_cache_misses_still_teaches(db):
    log_a_machine_that_likes_bsr(db)
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.execute("UPDATE workloads SET features = json_remove(features, '$.misses')")
    assert asp.compile("spmv", asp.load("gen:stencil:side=120")).config.format == "bsr"
    assert json.loads(run_cli("train", "--json").stdout)["workloads"] == 4
    workload = workload_of(asp.load("gen:stencil:side=100"))
    journal_in(db, workload, 1).add_workload("")
    assert [h.case.features for h in histories.all_histories(db).values() if h.case.features.misses] == [
        workload.features
    ]


def test_a_model_from_a_newer_release_is_refused():
    trees = xgboost.Booster(model_file=bytearray(small_model(Replay("spmv")).to_bytes()))
    note = json.loads(trees.attr("autosparse"))
    trees.set_attr(autosparse=json.dumps(note | {"format": note["format"] + 1}))
    with pytest.raises(asp.InputError, match="newer"):
        CostModel.from_bytes(trees.save_raw("ubj"))


@pytest.mark.parametrize("size", [0, 5000])
def test_a_damaged_model_costs_nothing(size):
    with_shipped = asp.compile("spmv", asp.load(BLOCKS))
    Path(os.environ["AUTOSPARSE_MODEL"]).write_bytes(files.SHIPPED.read_bytes()[:size])
    with pytest.warns(UserWarning, match="shipped model.*damaged"):
        kernel = asp.compile("spmv", asp.load(BLOCKS))
    assert (kernel.origin, kernel.config) == ("predicted", with_shipped.config)


def test_packing_is_weighed_against_the_calls():
    A = asp.load(BLOCKS)
    install_a_model_that_likes("bsr", workload_of(A, 32))
    once, often, unsaid = (asp.compile("spmm", A, width=32, expected_calls=n) for n in (1, 10**7, None))
    assert (once.origin, once.config) == (
        "default",
        asp.compile("spmm", A, width=32, config="default").config,
    )
    assert [(k.origin, k.config.format) for k in (often, unsaid)] == [("predicted", "bsr")] * 2
    for wrong in (-1, "many", math.nan):
        with pytest.raises(asp.InputError, match="expected_calls"):
            asp.spmv(A, np.ones(A.shape[1]), expected_calls=wrong)


def test_only_values_that_are_used_again_and_again_start_an_upgrade(monkeypatch):
    jobs = []
    monkeypatch.setattr("autosparse.runtime.service.start", jobs.append)
    A = asp.load(BLOCKS)
    install_a_model_that_likes("bsr", workload_of(A, 64))
    X, calls = np.ones((A.shape[1], 64), np.float32), break_even(workload_of(A, 64))
    for _ in range(calls - 1):
        A @ X
    for _ in range(calls):
        A.with_values(A.values) @ X
    assert not jobs
    assert_product(A @ X, A, X)
    assert "bsr" in [kernel.plan.config.format for kernel, _ in jobs[0]()]


def test_a_remembered_prediction_follows_the_model():
    A = asp.load(BLOCKS)
    for format in ("bsr", "sell"):
        install_a_model_that_likes(format, workload_of(A, 32))
        time.sleep(0.1)  # a file that has only just changed is not trusted to stay as it is
        assert [asp.compile("spmm", A, width=32).config.format for _ in range(2)] == [format] * 2


@settings(max_examples=12)
@given(A=matrices(), width=st.sampled_from([1, 24]), format=st.sampled_from([None, "padded", "bsr"]))
def test_a_predicted_kernel_is_right_and_keeps_to_its_pin(A, width, format):
    kernel, X = asp.compile("spmm", A, width=width, format=format), np.ones((A.shape[1], width), np.float32)
    assert Pin.of(format).admits(kernel.config)
    assert_product(kernel(X), A, X)
