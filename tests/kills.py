"""`kill -9` at random moments of a job, and what must hold afterwards."""

import os
import re
import signal
import subprocess
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
from services import wait_for
from support import COMMAND, assert_product, logged

import autosparse as asp

WIDTH = 8


def measuring_processes():
    """Those that were started under this test's folder of locks."""
    mark, found = f"AUTOSPARSE_LOCKS={os.environ['AUTOSPARSE_LOCKS']}\0".encode(), []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (
                b"cpu.codegen.kernel" in (process / "cmdline").read_bytes()
                and mark in (process / "environ").read_bytes()
            ):
                found.append(int(process.name))
    return found


class Job:
    def __init__(self, folder, db, matrices, trials, *options):
        self.matrices = [f"gen:social:nodes={300 + n}" for n in range(matrices)]
        self.db, self.trials, self._options, self._output = db, trials, options, folder / "output.txt"
        self.start()

    def start(self):
        options = "--width", WIDTH, "--trials", self.trials, "--missing", "--db", self.db, *self._options
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                [*COMMAND, "tune", *self.matrices, *map(str, options)], stdout=output, stderr=output
            )

    @property
    def output(self):
        return self._output.read_text()

    def rows(self):
        return {row["id"]: row for row in logged(self.db, "trials")}

    def await_a_trial(self):
        """A job that ends first is given more to do."""
        before = len(self.rows())
        while (
            wait_for(lambda: len(self.rows()) > before or self.process.poll() is not None)
            and len(self.rows()) == before
        ):
            assert self.process.returncode == 0, self.output
            self.trials += 2
            self.start()

    def finish(self, seen):
        """Every trial that was `seen` is still there, none is doubled, and the winners are right."""
        assert self.process.wait(600) == 0, self.output
        rows = self.rows()
        assert all(rows[id] == row for id, row in seen.items())
        assert Counter(row["status"] for row in rows.values()) == {"ok": len(self.matrices) * self.trials}
        assert len({(row["workload_id"], row["config"]) for row in rows.values()}) == len(rows)
        for record in (records := asp.query(db=self.db)):
            A = asp.load(record.matrix)
            kernel = asp.compile("spmm", A, width=WIDTH, threads=record.threads, db=self.db)
            X = np.random.default_rng(0).random((A.shape[1], WIDTH), np.float32)
            assert kernel.origin == "measured"
            assert_product(kernel(X), A, X)
        assert len(records) == len(self.matrices)
        wait_for(lambda: not measuring_processes(), 20)


def kill_repeatedly(job, victims, rng, cluster=None):
    """Each victim is "tuner", "measuring" or "dask"."""
    seen = {}
    for victim in victims:
        if victim != "tuner" or rng.random() < 0.8:
            job.await_a_trial()
        else:
            time.sleep(rng.uniform(0, 2))  # as it starts, and perhaps creates the log
        time.sleep(rng.uniform(0, 0.3))
        seen |= job.rows()
        if victim == "tuner":
            job.process.kill()
            job.process.wait()
            announced = max(map(int, re.findall(r"^trial (\d+)", job.output, re.MULTILINE)), default=0)
            assert len(job.rows()) >= announced
            wait_for(lambda: not measuring_processes(), 20)
            job.start()
        elif victim == "measuring":
            for pid in measuring_processes()[:1]:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        else:
            worker = cluster.workers.pop(rng.randrange(len(cluster.workers)))
            worker.kill()
            worker.wait()
            cluster.add_worker()
    job.finish(seen)
