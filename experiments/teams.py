"""The log and jobs at a team's scale. Name one part, which prints its figures.

    python experiments/teams.py best|memory|workers|kills

It needs the tests' extra, whose cluster and checks it uses.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import autosparse as asp
from autosparse.backends.defaults import default_config
from autosparse.measure.journal import Journal
from autosparse.measure.result import Result
from autosparse.records.writer import store

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import kills
from services import Cluster, Postgres, wait_for
from support import COMMAND, execute, workload_of


def best(scratch):
    """A million trials of 1,000 workloads. Half have had no run-off, and one trial in 50 has failed."""
    matrices = [asp.load(f"gen:social:nodes={100 + n}") for n in range(1000)]

    def events():
        for n, A in enumerate(matrices):
            journal = Journal((found := []).append, workload := workload_of(A, 32), 1)
            journal.add_workload(A.name)
            for k in range(1000):
                config = default_config(workload).replace(chunks=1 + k % 50, prefetch=k // 50)
                journal.add_trial(config, Result("ok", 1.0 + k, 1.0) if k % 50 else Result("crash"))
            if n % 2:
                journal.add_runoff({config: 1.0}, {"default": 2.0})
            yield from found

    with closing(Postgres()) as server:
        for name, db in {"SQLite": scratch / "log.db", "PostgreSQL": server.new_database()}.items():
            trials, times = store(db, events())["trial"], []
            execute(db, "analyze")
            for A in random.Random(0).sample(matrices, 200):
                start = time.perf_counter()
                assert asp.best("spmm", A, width=32, db=db)
                times.append(1000 * (time.perf_counter() - start))
            most = sorted(times)[190]
            print(f"{name}, {trials:,} trials: median {median(times):.1f} ms, 95% under {most:.1f}")


def memory(scratch):
    """Of the tuner and of its measuring process, in one search."""

    def resident(pid):
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20

    job = kills.Job(scratch, db := scratch / "log.db", 1, 5100, "--threads", 1)
    job.await_a_trial()
    for trials in (100, 500, 1000, 2000, 3000, 4000, 5000):
        while execute(db, "select count(*) as n from trials")[0]["n"] < trials:
            assert job.process.poll() is None, job.output
            time.sleep(1)
        tuner, worker = map(resident, (job.process.pid, *kills.measuring_processes()))
        print(f"{trials:,} trials: tuner {tuner} MiB, measuring process {worker} MiB", flush=True)
    job.process.wait()


def workers(scratch):
    """From the command's start to its end, with empty logs and kernel caches. The client shares the cores."""
    matrices = [
        f"gen:{family}:nodes={nodes}"
        for family in ("social", "circuit", "mesh")
        for nodes in range(2000, 8000, 500)
    ]
    seconds = []
    for cores in sorted(os.sched_getaffinity(0))[:1], sorted(os.sched_getaffinity(0))[:2]:
        with closing(Cluster(scratch)) as cluster:
            for core in cores:
                cluster.add_worker(core)
            cluster.wait_for_workers()
            options = (
                "--width",
                32,
                "--trials",
                30,
                "--scheduler",
                cluster.address,
                "--db",
                scratch / f"{len(cores)}.db",
            )
            start, before = time.perf_counter(), sum(os.times()[2:4])
            subprocess.run(
                [*COMMAND, "tune", *matrices, *map(str, options)], check=True, stdout=subprocess.DEVNULL
            )
            seconds.append(time.perf_counter() - start)
            print(f"The client took {(sum(os.times()[2:4]) - before) / seconds[-1]:.2f} of a core")
    print(f"One worker {seconds[0]:.1f} s, two {seconds[1]:.1f} s: {seconds[0] / seconds[1]:.2f}x")


def kill_rounds(scratch):
    """Sixty on this machine, and forty on a cluster."""
    rng = random.Random(0)
    job = kills.Job(scratch, scratch / "here.db", 12, 8, "--threads", 1)
    kills.kill_repeatedly(job, rng.sample(["tuner", "measuring"] * 30, 60), rng)
    print(f"60 kills here: {len(job.rows())} trials, none lost or doubled", flush=True)
    with closing(Cluster(scratch)) as cluster:
        cluster.add_worker()
        cluster.add_worker()
        job = kills.Job(scratch, scratch / "there.db", 20, 8, "--threads", 1, "--scheduler", cluster.address)
        kills.kill_repeatedly(
            job, rng.sample(["dask", "dask", "dask", "tuner", "measuring"] * 8, 40), rng, cluster
        )
    wait_for(lambda: not kills.measuring_processes())
    print(f"40 kills on a cluster: {len(job.rows())} trials, none lost or doubled")


def main():
    parts = {"best": best, "memory": memory, "workers": workers, "kills": kill_rounds}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    part = parts[parser.parse_args().part]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"AUTOSPARSE_LOCKS": scratch, "AUTOSPARSE_CACHE": f"{scratch}/cache"}
        part(Path(scratch))


if __name__ == "__main__":
    main()
