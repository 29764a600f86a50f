import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC

import numpy as np
import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from services import free_port
from support import (
    assert_product,
    execute,
    log_trials,
    logged,
    random_matrix,
    run_cli,
    run_python,
    workload_of,
)

import autosparse as asp
from autosparse.api.request import KernelRequest
from autosparse.backends.defaults import default_config, with_defaults
from autosparse.measure.result import Result
from autosparse.records import histories, schema
from autosparse.records.connection import reading, require_writable, writing
from autosparse.records.writer import journal_in

A = random_matrix(np.random.default_rng(0), 30, 20, 200)
WORKLOAD = workload_of(A)
CSR, BSR, SELL = (with_defaults({"format": name}, WORKLOAD) for name in ("csr", "bsr", "sell"))


def test_the_migrations_make_the_schema(log):
    with writing(log) as connection:
        context = MigrationContext.configure(connection, opts={"version_table": schema.VERSION_TABLE})
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_revision() == schema.REVISION


def test_the_latest_runoff_decides(log):
    writer, _ = log_trials(log, WORKLOAD)
    assert asp.best("spmv", A).config == BSR
    writer.add_runoff({BSR: 0.1, CSR: 0.5}, {"default": 0.5})
    writer.add_runoff({SELL: 4.0, CSR: 6.0}, {"default": 6.0})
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
    log_trials(f"sqlite:///{db}", WORKLOAD)
    other = asp.SparseTensor.from_coo([c[::-1] for c in A.coords], np.arange(A.nnz, dtype="f"), shape=A.shape)
    kernel = asp.compile("spmv", other)
    assert kernel.config == BSR.replace(coding="int16")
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
def test_another_workloads_record_is_not_ours(log, other):
    log_trials(log, other)
    assert asp.best("spmv", A) is None
    assert asp.compile("spmv", A).origin == "predicted"


def test_a_workload_needs_no_matrix_to_be_reported(db):
    log_trials(db, WORKLOAD)
    [history] = histories.related(db, workload_of(A, dtype="float64"))
    assert (history.case.features, history.ratios[BSR]) == (A.features, pytest.approx(1 / 3))
    [row] = logged(db, "workloads")
    assert row["name"].endswith("--")
    assert (np.sum(json.loads(row["thumbnail"])), sum(json.loads(row["row_histogram"]))) == (A.nnz, 30)


def test_only_workloads_that_the_model_can_read_are_related(db):
    log_trials(db, workload_of(A, 0))
    log_trials(db, workload_of(A, 4))
    log_trials(db, workload_of(A, 8))
    execute(db, "update workloads set features = json_set(features, '$.new', 1) where width = 4")
    assert [history.case.width for history in histories.related(db, workload_of(A, 2))] == [8]


def test_a_winner_that_has_failed_since_is_not_served(log):
    writer, _ = log_trials(log, WORKLOAD)
    writer.add_runoff({BSR: 1.0, SELL: 2.0}, {})
    writer.add_trial(BSR, Result("wrong"))
    assert asp.best("spmv", A).config == SELL


def test_trials_of_another_generator_are_served_but_not_trusted(log):
    log_trials(log, WORKLOAD)
    assert (len(histories.own_trials(log, WORKLOAD, 1)), histories.own_trials(log, WORKLOAD, 2)) == (4, {})


def test_the_model_learns_from_the_latest_generator_that_measured_a_workload(db):
    log_trials(db, WORKLOAD)
    assert [len(history.ratios) for history in histories.all_histories(db).values()] == [4]
    journal_in(db, WORKLOAD, 2).add_trial(config := default_config(WORKLOAD), Result("ok", 1.0, 1.0))
    [history] = histories.all_histories(db).values()
    assert (history.ratios, history.runoffs) == ({config: 1.0}, [])


def test_queries_leave_the_file_unchanged(db):
    assert asp.best("spmv", A) is None
    assert not db.exists()
    log_trials(db, WORKLOAD)
    before = db.read_bytes()
    assert asp.best("spmv", A)
    assert (db.read_bytes(), list(db.parent.iterdir())) == (before, [db])


@pytest.mark.parametrize(
    "config", ['{"format": "x"}', '{"format": "bsr"}', '{"tile": -4}', '{"tile": [1]}', "[]"]
)
def test_a_config_that_cannot_run_is_passed_over(log, config):
    log_trials(log, WORKLOAD)
    execute(log, "update trials set config = :config where format = 'bsr'", config=config)
    assert asp.compile("spmv", A).config == SELL


def test_a_row_that_cannot_serve_costs_only_speed(log):
    B, ones = asp.load("gen:rmat:scale=6"), np.ones((64, 4), "f")
    journal = journal_in(
        log, KernelRequest.of("attention", B, width=4, dtype=None, format=None, params={}).workload, 1
    )
    journal.add_workload("")
    journal.add_runoff({asp.Config(format="dia", slice_height=16, threads=256, tile=1024): 1.0}, {})
    assert asp.attention(B, ones, ones, ones).max() == pytest.approx(1)
    execute(log, "update finalists set seconds = -1")
    assert asp.best("attention", B, width=4) is None


def test_a_log_from_a_newer_release_is_refused_untouched(log):
    log_trials(log, WORKLOAD)
    execute(log, "update autosparse_version set version_num = '9999'")
    before = [
        execute(log, f"select * from {table}") for table in ("autosparse_version", *schema.metadata.tables)
    ]
    with pytest.warns(UserWarning, match="newer autosparse"):
        assert asp.compile("spmv", A).origin == "predicted"
    with pytest.raises(asp.LogError, match="newer autosparse"):
        asp.tune("spmv", A, trials=1)
    assert run_cli("db", "prune", "--keep", 0).returncode == 1
    assert [
        execute(log, f"select * from {table}") for table in ("autosparse_version", *schema.metadata.tables)
    ] == before


def test_a_log_of_the_first_schema_opens_whole(log, tmp_path, monkeypatch):
    writer, _ = log_trials(new := tmp_path / "new.db", WORKLOAD)
    writer.add_runoff({SELL: 1.0, CSR: 2.0}, {"default": 2.0})
    upgrade = command.upgrade
    with monkeypatch.context() as patch:
        patch.setattr(command, "upgrade", lambda settings, _: upgrade(settings, "0001"))
        with reading(new) as source, writing(log) as connection:
            for table in (schema.workloads, schema.trials, schema.finalists):
                rows = [dict(row) for row in source.execute(table.select()).mappings()]
                zoned = [
                    row | {"created": row["created"].replace(tzinfo=UTC)} for row in rows if "created" in row
                ]
                connection.execute(table.insert(), zoned or rows)
    for revision in ("0001", schema.REVISION):
        assert (asp.query(), asp.trials()) == (asp.query(db=new), asp.trials(db=new))
        assert [len(history.ratios) for history in histories.all_histories(log).values()] == [4]
        assert asp.compile("spmv", A).config == SELL
        assert execute(log, "select * from autosparse_version") == [{"version_num": revision}]
        require_writable(log)
    assert [row["config"] for row in logged(log, "best_configs")] == [SELL]


@pytest.mark.parametrize(
    "url",
    [
        "nosuchdialect://me:hunter2@127.0.0.1/log?password=hunter2",
        "postgresql://me:my@hunter2@127.0.0.1/log",
        "postgresql:/me:hunter2@127.0.0.1/log",
        "host=127.0.0.1 password=hunter2",
        "postgresql://me:hunter2@127.0.0.1:port/log",
        "postgres://me:hunter2@127.0.0.1:{port}/log",
        "postgresql://me@127.0.0.1:{port}/log?password=hunter2",
    ],
)
def test_a_password_is_never_shown(url):
    done = run_cli("best", "--db", url.format(port=free_port()))
    assert (done.returncode > 0, "hunter2" in done.stderr + done.stdout) == (True, False)


def test_a_writer_killed_in_mid_commit(db):
    log_trials(db, WORKLOAD)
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


def test_eight_processes_open_one_new_log(log):
    code = """
        import glob, os, time, alembic.command, autosparse as asp
        from autosparse.measure.result import Result
        from autosparse.records.writer import journal_in
        from autosparse.schedule.signature import Signature
        from autosparse.schedule.workload import Workload
        pattern = asp.load("gen:stencil:side=4").pattern
        writer = journal_in(None, Workload.of(Signature.structural("transpose"), pattern), 1)
        ready = os.environ["AUTOSPARSE_MODEL"] + ".ready"
        open(ready + str(os.getpid()), "w").close()
        while len(glob.glob(ready + "*")) < 8:
            time.sleep(0.02)
        writer.add_workload("shared")
        for n in range(10):
            writer.add_trial(asp.Config(), Result("ok", 1.0, 1.0))
    """
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run_python, [code] * 8))
    assert (len(logged(log, "workloads")), len(logged(log, "trials"))) == (1, 80)
