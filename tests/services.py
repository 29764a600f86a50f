"""A PostgreSQL server and a Dask cluster of the tests' own, on loopback."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

import psycopg
import pytest

PASSWORD = "hunter2-of-the-tests"


def require(program, what):
    """CI installs every program, so there one that is missing fails the test."""
    if not program:
        (pytest.fail if os.environ.get("AUTOSPARSE_TESTS_NEED_ALL") else pytest.skip)(f"needs {what}")
    return program


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Postgres:
    def __init__(self):
        found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
        self._programs = Path(require(found, "PostgreSQL")).resolve().parent
        self._user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
        self._folder, self.port, self._numbers = Path(tempfile.mkdtemp()), free_port(), count()
        (self._folder / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(self._folder, self._user)
        self._run("initdb", "-U", "me", "--pwfile=password", "-A", "password", "-E", "UTF8", "--no-sync")
        self.start()

    def start(self):
        settings = f"-h 127.0.0.1 -p {self.port} -k '' -c fsync=off -c timezone=Asia/Tokyo"
        self._run("pg_ctl", "start", "-w", "-l", "log", "-o", settings)

    def stop(self):
        self._run("pg_ctl", "stop", "-m", "immediate")

    def close(self):
        self.stop()
        shutil.rmtree(self._folder)

    def new_database(self):
        server, name = f"postgresql://me:{PASSWORD}@127.0.0.1:{self.port}", f"log{next(self._numbers)}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"create database {name}")
        return f"{server}/{name}"

    def _run(self, program, *args):
        command = [self._programs / program, "-D", "data", *args]
        subprocess.run(command, cwd=self._folder, user=self._user, check=True, stdout=subprocess.DEVNULL)


class Cluster:
    """Each worker has a folder and a kernel cache of its own, and a log that it must not touch."""

    def __init__(self, folder):
        self.folder, self.address, self.workers = folder, f"tcp://127.0.0.1:{(port := free_port())}", []
        options = (
            "--host",
            "127.0.0.1",
            "--port",
            port,
            "--no-dashboard",
            "--dashboard-address",
            "127.0.0.1:0",
        )
        self._scheduler = self._dask("scheduler", *options)

    def add_worker(self, core=None):
        home = Path(tempfile.mkdtemp(dir=self.folder))
        options = (
            "--host",
            "127.0.0.1",
            "--nthreads",
            1,
            "--no-nanny",
            "--no-dashboard",
            "--dashboard-address",
            "127.0.0.1:0",
        )
        environment = os.environ | {"AUTOSPARSE_DB": str(home / "never.db"), "AUTOSPARSE_CACHE": str(home)}
        pin = None if core is None else lambda: os.sched_setaffinity(0, {core})
        self.workers.append(
            self._dask("worker", self.address, *options, cwd=home, env=environment, preexec_fn=pin)
        )

    def wait_for_workers(self):
        from distributed import Client

        with Client(self.address, timeout=60, set_as_default=False) as client:
            client.wait_for_workers(len(self.workers), timeout=120)

    def close(self):
        for process in [*self.workers, self._scheduler]:
            process.kill()
            process.wait()

    def _dask(self, *args, **options):
        with (self.folder / "dask.log").open("a") as log:
            return subprocess.Popen(
                [sys.executable, "-m", "dask", *map(str, args)], stdout=log, stderr=log, **options
            )
