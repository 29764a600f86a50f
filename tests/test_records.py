import json
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from support import assert_product, logged, random_matrix, run_python, workload_of

import autosparse as asp
from autosparse.measure.result import Result
from autosparse.records import queries, schema
from autosparse.records.connection import writing
from autosparse.records.writer import journal_in
from autosparse.schedule.defaults import with_defaults

A = random_matrix(np.random.default_rng(0), 30, 20, 200)
WORKLOAD = workload_of(A)
CSR, BSR, SELL = (with_defaults({"format": name}, WORKLOAD) for name in ("csr", "bsr", "sell"))


def log_trials(db, workload=WORKLOAD):
    writer = journal_in(db, workload, 1)
    writer.add_workload("name'); drop table trials; --")
    for config, seconds in ((CSR, 3.0), (BSR, 1.0), (SELL, 2.0)):
        writer.add_trial(config, Result("ok", seconds, seconds / 3))
    writer.add_trial(CSR.replace(unroll=16), Result("wrong"))
    return writer


def execute(db, sql, *values):
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.execute(sql, values)


def test_the_migrations_make_the_schema(db):
    with writing(db) as connection:
        context = MigrationContext.configure(connection, opts={"version_table": schema.VERSION_TABLE})
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_revision() == schema.REVISION


def test_the_latest_runoff_decides(db):
    writer = log_trials(db)
    assert asp.best("spmv", A).config == BSR
    writer.add_runoff({CSR: 0.5, BSR: 0.1}, {"default": 0.5})
    writer.add_runoff({CSR: 6.0, SELL: 4.0}, {"default": 6.0})
    record = asp.best("spmv", A)
    assert (record.config, record.format, record.seconds, record.speedup("default")) == (
        SELL,
        "sell",
        4.0,
        1.5,
    )
    assert (asp.best("spmv", A, format="bsr").seconds, asp.best("spmv", A, format="dia")) == (0.1, None)
    kernel = asp.compile("spmv", A)
    assert (kernel.config, kernel.origin) == (SELL, "measured")


def test_other_values_and_another_order_find_the_record(db):
    log_trials(f"sqlite:///{db}")
    other = asp.SparseTensor.from_coo([c[::-1] for c in A.coords], np.arange(A.nnz, dtype="f"), shape=A.shape)
    kernel = asp.compile("spmv", other)
    assert kernel.config == BSR
    assert_product(kernel(np.ones(20, "f")), other, np.ones(20))


@pytest.mark.parametrize(
    "other",
    [
        replace(WORKLOAD, device=replace(WORKLOAD.device, name="another CPU")),
        replace(WORKLOAD, threads=WORKLOAD.threads + 1),
        workload_of(A, dtype="float64"),
        workload_of(A, 1),
        workload_of(random_matrix(np.random.default_rng(1), 30, 20, 200)),
    ],
)
def test_another_workloads_record_is_not_ours(db, other):
    log_trials(db, other)
    assert asp.best("spmv", A) is None
    assert asp.compile("spmv", A).origin == "default"


def test_a_workload_needs_no_matrix_to_be_reported(db):
    log_trials(db)
    [history] = queries.related_histories(db, workload_of(A, dtype="float64"), 1, 5)
    assert (history.features, history.ratios[BSR]) == (A.features, pytest.approx(1 / 3))
    [row] = logged(db, "workloads")
    assert row["name"].endswith("--")
    assert (np.sum(json.loads(row["thumbnail"])), sum(json.loads(row["row_histogram"]))) == (A.nnz, 30)


def test_only_workloads_that_the_model_can_read_are_related(db):
    log_trials(db, workload_of(A, 0))
    log_trials(db, workload_of(A, 4))
    log_trials(db, workload_of(A, 8))
    execute(db, "update workloads set features = json_set(features, '$.new', 1) where width = 4")
    assert [history.width for history in queries.related_histories(db, workload_of(A, 2), 1, 5)] == [8]


def test_a_winner_that_has_failed_since_is_not_served(db):
    writer = log_trials(db)
    writer.add_runoff({BSR: 1.0, SELL: 2.0}, {})
    writer.add_trial(BSR, Result("wrong"))
    assert asp.best("spmv", A).config == SELL


def test_trials_of_another_generator_are_served_but_not_trusted(db):
    log_trials(db)
    assert (len(queries.own_trials(db, WORKLOAD, 1)), queries.own_trials(db, WORKLOAD, 2)) == (4, {})


def test_queries_leave_the_file_unchanged(db):
    assert asp.best("spmv", A) is None
    assert not db.exists()
    log_trials(db)
    before = db.read_bytes()
    assert asp.best("spmv", A)
    assert (db.read_bytes(), list(db.parent.iterdir())) == (before, [db])


@pytest.mark.parametrize(
    "config", ['{"format": "x"}', '{"format": "bsr"}', '{"tile": -4}', '{"tile": [1]}', "[]"]
)
def test_a_config_that_cannot_run_is_passed_over(db, config):
    log_trials(db)
    execute(db, "update trials set config = ? where format = 'bsr'", config)
    assert asp.compile("spmv", A).config == SELL


@pytest.mark.parametrize("cause", ["not a database", "newer autosparse"])
def test_an_unusable_log_stops_only_tuning(db, cause):
    log_trials(db)
    if cause == "not a database":
        db.write_text("this is not a database, but is long enough to be taken for a header" * 3)
    else:
        execute(db, "update autosparse_version set version_num = '9999'")
    before = db.read_bytes()
    with pytest.warns(UserWarning, match=cause):
        assert asp.compile("spmv", A).origin == "default"
    with pytest.raises(asp.LogError, match=cause):
        asp.tune("spmv", A, trials=1)
    assert db.read_bytes() == before


def test_a_password_is_never_shown():
    with pytest.raises(asp.LogError) as caught:
        asp.best("spmv", A, db="nosuchdialect://me:hunter2@127.0.0.1/log?password=hunter2")
    assert "hunter2" not in str(caught.value)


def test_a_writer_killed_in_mid_commit(db):
    log_trials(db)
    code = """if True:
        import os, sqlite3, sys
        connection = sqlite3.connect(sys.argv[1])
        connection.execute("pragma cache_size = 1")  # so that changes reach the file before the commit
        connection.execute("update trials set seconds = 9, detail = zeroblob(1000000)")
        os._exit(9)
    """
    assert subprocess.run([sys.executable, "-c", code, db]).returncode == 9
    assert db.with_name("results.db-journal").exists()
    assert asp.best("spmv", A).seconds == 1.0


def test_four_processes_open_one_new_log(db):
    code = """
        import glob, os, time, alembic.command, autosparse as asp
        from autosparse.measure.result import Result
        from autosparse.records.writer import journal_in
        from autosparse.signature import Signature
        from autosparse.workload import Workload
        pattern = asp.load("gen:stencil:side=4").pattern
        writer = journal_in(None, Workload.of(Signature.structural("transpose"), pattern), 1)
        ready = os.environ["AUTOSPARSE_DB"] + ".ready"
        open(ready + str(os.getpid()), "w").close()
        while len(glob.glob(ready + "*")) < 4:
            time.sleep(0.001)
        writer.add_workload("shared")
        for n in range(25):
            writer.add_trial(asp.Config(), Result("ok", 1.0, 1.0))
    """
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_python, [code] * 4))
    assert (len(logged(db, "workloads")), len(logged(db, "trials"))) == (1, 100)
