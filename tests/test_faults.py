"""Real processes, logs and caches that fail. Failing candidates are in test_tune.py."""

import random
import resource
import sqlite3
import subprocess
import time
import warnings
from contextlib import closing
from functools import partial

import kills
import numpy as np
from services import PASSWORD, free_port
from support import COMMAND, assert_product, random_matrix, run_cli

import autosparse as asp
from autosparse.backends.cpu.modules import load_code
from autosparse.records.connection import require_writable


def complaints_of_operators():
    """What three new matrices say, all of whose products must be right."""
    rng = np.random.default_rng(0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for width in (3, 5, 6):
            A, X = random_matrix(rng, 30, 20, 100 + width), rng.random((20, width), np.float32)
            assert_product(A @ X, A, X)
            assert_product(asp.compile("spmm", A, width=width)(X), A, X)
    return [str(warning.message) for warning in caught]


def assert_tune_stops(cause):
    done = run_cli("tune", "gen:fem:side=3", "gen:fem:side=4", "--op", "spmv", "--trials", 1)
    assert (done.returncode, done.stdout, cause in done.stderr) == (1, "", True), done.stderr
    assert PASSWORD not in done.stderr


def test_kills_of_the_tuner_and_the_measuring_process(tmp_path, db):
    kills.kill_repeatedly(kills.Job(tmp_path, db, 2, 5), ["measuring", "tuner"], random.Random(1))


def test_postgres_restarts_in_the_middle_of_a_job(tmp_path, postgres):
    job = kills.Job(tmp_path, postgres.new_database(), 1, 10)
    job.await_a_trial()
    seen = job.rows()
    postgres.stop()
    time.sleep(1)
    postgres.start()
    job.finish(seen)
    assert PASSWORD not in job.output


def test_a_full_disk_stops_the_job_and_spoils_nothing(tmp_path, db):
    require_writable(db)
    with closing(sqlite3.connect(db)) as connection:
        connection.execute("create table ballast as select zeroblob(2000000)")
    room = db.stat().st_size + 8192
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (room, room))
    command = [*COMMAND, "tune", "gen:social:nodes=300", "--width", str(kills.WIDTH), "--trials", "60"]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit)
    assert (done.returncode, "cannot write the log" in done.stderr, "Traceback" in done.stderr) == (
        1,
        True,
        False,
    )
    seen = {row["id"]: row for row in kills.logged(db, "trials")}
    assert 0 < len(seen) < 60
    kills.Job(tmp_path, db, 1, len(seen) + 1).finish(seen)


def test_a_corrupt_log(db):
    db.write_text("this is not a database, but is long enough to be taken for a header" * 3)
    before, [complaint] = db.read_bytes(), complaints_of_operators()
    assert "not a database" in complaint
    assert_tune_stops("not a database")
    assert db.read_bytes() == before


def test_a_locked_log(db, monkeypatch):
    require_writable(other := db.with_name("other.db"))
    other.rename(db)
    monkeypatch.setattr("autosparse.records.connection._READ_WAIT", 0.1)
    monkeypatch.setattr("autosparse.records.connection._WRITE_WAIT", 0.1)
    with closing(sqlite3.connect(db)) as holder:
        holder.execute("begin exclusive")
        [complaint] = complaints_of_operators()
        assert "locked" in complaint
        assert_tune_stops("locked")


def test_an_unreachable_log(monkeypatch):
    monkeypatch.setenv("AUTOSPARSE_DB", f"postgresql://me:{PASSWORD}@127.0.0.1:{free_port()}/log")
    [complaint] = complaints_of_operators()
    assert ("refused" in complaint, PASSWORD in complaint) == (True, False)
    assert_tune_stops("refused")


def test_a_read_only_log(postgres, monkeypatch):
    require_writable(url := postgres.new_database())
    monkeypatch.setenv("AUTOSPARSE_DB", f"{url}?options=-c%20default_transaction_read_only%3Don")
    assert complaints_of_operators() == []
    assert_tune_stops("read-only")


def test_a_kernel_cache_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AUTOSPARSE_CACHE", str(tmp_path / "file"))
    load_code.cache_clear()
    [complaint] = complaints_of_operators()
    assert "not caching kernels" in complaint
    assert_tune_stops("cannot write the kernel cache")
