"""Jobs of many workloads, here and on a cluster."""

import json
import os
import random
from contextlib import closing
from dataclasses import replace

import kills
import pytest
import scipy.io
from services import Cluster, free_port, wait_for
from support import cli, logged, run_cli

import autosparse as asp
from autosparse.batch.job_file import read_job
from autosparse.batch.task_queue import DeviceSlot, Machine, TaskQueue
from autosparse.batch.tasks import Task, sources_in
from autosparse.hardware.devices import Gpu, host_cpu
from autosparse.measure.locks import DeviceLock


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "matrices" / "é [1]").mkdir(parents=True)
    scipy.io.mmwrite(folder / "a.mtx", asp.load("gen:stencil:side=6").to_scipy())
    (folder / "bad.mtx").write_text("%%MatrixMarket matrix coordinate real general\n2 2 2\n1 1 1\n")
    (folder / "c.csv").write_text("source,target\n0,1\n1,2\n")
    for other in ("README.txt", "._a.mtx", "plot.png"):
        (folder / other).write_text("not a matrix")
    return folder.parent


def test_folders_and_globs(folder):
    def names(source):
        return [os.path.basename(path) for path in sources_in(str(source))]  # noqa: PTH119

    assert names(folder) == names(folder / "é [1]") == ["a.mtx", "bad.mtx", "c.csv"]
    assert names(folder / "**" / "*.mtx") == ["a.mtx", "bad.mtx"]
    assert names(folder / "*.npz") == ["*.npz"]
    (folder / "sources.mtx").touch()
    assert "sources.mtx" in names(folder)


def test_a_job_file_is_a_product(folder):
    (job := folder / "job.toml").write_text(
        """\ufeffbudget = 5
        dtypes = ["float32", "float64"]
        [[job]]
        matrices = ["*/a.mtx", { path = "gen:fem", key = "k" }]
        ops = ["spmv", { op = "gspmm", reduce = "max" }]
        widths = [8, "any"]
        [[job]]
        matrices = "gen:rmat"
        dtypes = "float16"
        targets = ["cpu", "all"]
        """
    )
    tasks = read_job(job, {"seed": 3})
    assert len({repr(task) for task in tasks}) == 2 * 3 * 2 + 2
    assert {(t.op, t.width, *t.params.values()) for t in tasks[:-2]} == {
        ("spmv", None),
        ("gspmm", 8, "max"),
        ("gspmm", None, "max"),
    }
    assert tasks[0].source == str(folder / "é [1]" / "a.mtx")
    assert tasks[-1] == Task("gen:rmat", dtype="float16", target="all", budget=5, seed=3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "matrices must list"),
        ("matrices = [", "Invalid"),
        ('matrices = "a"\nop = "spmv"', "unknown key 'op'"),
        ('matrices = "a"\nops = "spvm"', "unknown operator"),
        ('matrices = "a"\nwidths = [-1]', "width must"),
        ('matrices = "a"\ntargets = "tpu"', "unknown target"),
        ('matrices = "a"\nbudget = "5 s"', "budget must"),
        ("matrices = [{ file = 1 }]", "a matrix must"),
    ],
)
def test_a_bad_job_file_names_the_cause(tmp_path, text, cause):
    (tmp_path / "job.toml").write_text(text)
    with pytest.raises(asp.InputError, match=f"job.toml: .*{cause}"):
        read_job(tmp_path / "job.toml", {})


def test_a_job_goes_past_a_bad_matrix_and_then_does_only_what_is_missing(folder, db):
    done = run_cli("tune", folder, "--op", "spmv", "--trials", 2, "--json")
    assert (done.returncode, [record["trials"] for record in json.loads(done.stdout)]) == (2, [2, 2])
    assert "bad.mtx: line 3" in done.stderr
    assert "1 of 3 workloads failed" in done.stderr
    next(folder.rglob("bad.mtx")).unlink()
    before = logged(db, "finalists")
    done = run_cli("tune", folder, "--op", "spmv", "--trials", 2)
    assert (done.returncode, done.stdout.count("already in the log"), logged(db, "finalists")) == (
        0,
        2,
        before,
    )
    assert run_cli("tune", folder, "--op", "spmv", "--trials", 3).returncode == 0
    assert len(logged(db, "trials")) == 6


def test_the_queue_gives_a_task_once_or_once_for_each_kind():
    small, large, gpu = (
        DeviceSlot(host_cpu(), 2),
        DeviceSlot(replace(host_cpu(), name="large"), 64),
        DeviceSlot(Gpu("G", "sm_90"), None),
    )
    first = Machine({"cpu": [small], "all": [small]}, {}, "")
    second = Machine({"cpu": [large], "all": [large, gpu, gpu]}, {}, "")
    queue = TaskQueue([Task("a"), Task("b", target="all"), Task("c", target="cuda")])
    queue.machines += [first, second]
    taken = [
        a
        for machine in (first, first, second)
        for a in iter(lambda machine=machine: queue.take(machine), None)
    ]
    assert [(a.task.source, a.slot) for a in taken] == [("a", small), ("b", small), ("b", large), ("b", gpu)]
    assert (queue.equivalent_slots(taken[0]), queue.equivalent_slots(taken[1])) == ([small, large], [small])
    queue.give_back(taken[1])
    assert ([task.source for task in queue.undone()], queue.take(second)) == (["b", "c"], None)


def test_claims_never_share_a_core_or_a_gpu():
    every, locks = DeviceLock(), [DeviceLock() for _ in range(len(os.sched_getaffinity(0)) + 1)]
    granted = [lock for lock in locks if lock.take(1)]
    assert sorted(cpu for lock in granted for cpu in lock.cpus) == sorted(os.sched_getaffinity(0))
    granted.pop().release()
    assert every.take(256) == (not granted)
    for lock in [every, *granted]:
        lock.release()
    assert (locks[0].take(1, "gpu"), locks[1].take(1, "gpu"), every.take(256)) == (True, False, False)
    locks[0].release()
    assert every.take(256, "gpu")
    every.release()


def test_a_job_waits_for_cores_that_are_taken(tmp_path, db):
    (other := DeviceLock()).take(256)
    job = kills.Job(tmp_path, db, 1, 2)
    wait_for(lambda: "waiting for another run" in job.output)
    assert not job.rows()
    other.release()
    job.finish({})


def test_a_cluster_loses_nothing_to_kills(tmp_path, db):
    with closing(Cluster(tmp_path)) as cluster:
        cluster.add_worker()
        job = kills.Job(tmp_path, db, 2, 5, "--scheduler", cluster.address, "--target", "all")
        kills.kill_repeatedly(job, ["dask", "tuner"], random.Random(0), cluster)
        assert {row["device"] for row in logged(db, "workloads")} == {host_cpu().name}
        assert not list(tmp_path.rglob("never.db"))
        done = cli("tune", "gen:fem", "--scheduler", cluster.address, "--target", "cuda:99", "--wait", 0)
        assert (done.returncode, "no worker came" in done.stderr) == (1, True)


def test_a_scheduler_that_is_not_there(monkeypatch):
    monkeypatch.setattr("autosparse.batch.cluster._CONNECT", 0.2)
    done = run_cli("tune", "gen:fem", "--scheduler", f"tcp://127.0.0.1:{free_port()}")
    assert (done.returncode, "cannot reach the scheduler" in done.stderr) == (1, True)
