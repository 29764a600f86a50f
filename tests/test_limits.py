"""The limits on threads and memory that a user or a container sets."""

import math

import pytest
from support import run_python

from autosparse.hardware import cgroups
from autosparse.hardware.threads import machine_threads, physical_cores

STARTED_THREADS = """
import contextlib, os, sys, numpy as np, scipy.sparse.linalg, threadpoolctl, autosparse as asp
A = asp.load("gen:fem:side=12")
X, S, limit = np.ones((A.shape[1], 64), A.dtype), A.to_scipy(), contextlib.nullcontext()
exec(sys.argv[1])
before = len(os.listdir("/proc/self/task"))
with limit:
    for product in (A @ X, asp.aslinearoperator(S) @ X, asp.compile("spmm", A, width=64)(X)):
        np.testing.assert_allclose(product, S @ X, atol=1e-3)
    print(len(os.listdir("/proc/self/task")) - before)
A @ X
print(len(os.listdir("/proc/self/task")) - before)
"""


@pytest.mark.skipif(min(machine_threads(), len(physical_cores())) < 2, reason="needs two cores")
@pytest.mark.parametrize(
    ("setting", "under_it", "afterwards"),
    [
        ("", True, True),
        ("os.environ['OMP_NUM_THREADS'] = '1'", False, False),
        ("limit = threadpoolctl.threadpool_limits(1)", False, True),
        ("import torch; torch.set_num_threads(1)", False, False),
    ],
)
def test_a_limit_of_one_starts_no_thread(setting, under_it, afterwards, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    started = run_python(STARTED_THREADS, setting).stdout.split()
    assert [int(count) > 0 for count in started] == [under_it, afterwards]


@pytest.mark.parametrize(
    ("memberships", "files", "cores", "memory"),
    [
        ("0::/", {"cpu.max": "150000 100000", "memory.max": "4096"}, 2, 4096),
        (
            "0::/slice/job",
            {
                "slice/job/cpu.max": "max 100000",
                "slice/cpu.max": "300000 100000",
                "slice/job/memory.max": "max",
                "slice/memory.max": "8192",
            },
            3,
            8192,
        ),
        (
            "5:memory:/docker/id\n4:cpu,cpuacct:/docker/id\n1:name=systemd:/docker/id",
            {
                "cpu/cpu.cfs_quota_us": "50000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "1024",
            },
            1,
            1024,
        ),
        (
            "4:cpu,memory:/",
            {
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "9",
            },
            math.inf,
            9,
        ),
    ],
)
def test_a_containers_quotas(memberships, files, cores, memory, tmp_path, monkeypatch):
    for name, text in (files | {"memberships": memberships}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIPS", tmp_path / "memberships")
    assert (cgroups.core_quota.__wrapped__(), cgroups.memory_limit()) == (cores, memory)
