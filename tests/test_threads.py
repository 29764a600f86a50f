"""The pool, and what a call leaves behind in its process."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import run_python

import autosparse as asp
from autosparse.backends.cpu import program
from autosparse.backends.cpu.sweeping import bytes_to_sweep


@pytest.mark.parametrize("config", [{}, {"pack": True, "panel_kib": 16}, {"split": "entries"}])
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_many_python_threads_share_a_kernel(config, convert):
    A = asp.load("gen:rmat:scale=9,degree=64")
    kernel = asp.compile("spmm", A, width=32, threads=3, config=config | {"threads": 3})
    operands = np.random.default_rng(0).random((6, A.shape[1] * 32 + 1), np.float32)[:, 1:].reshape(6, -1, 32)
    expected = [kernel(X) for X in operands]

    def all_right(n):
        return all(np.array_equal(kernel(convert(operands[n])), expected[n]) for _ in range(150))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(all_right, range(6)))


@pytest.mark.parametrize("config", [{}, {"format": "sell", "order": "length"}, {"split": "entries"}])
@pytest.mark.parametrize(
    "source, is_swept", [("gen:social:nodes=3001", True), ("gen:stencil:side=55", False)]
)
def test_workers_sweep_only_a_vector_that_they_read_all_over(source, is_swept, config, monkeypatch):
    sizes = []
    monkeypatch.setattr(program, "bytes_to_sweep", lambda k: sizes.append(bytes_to_sweep(k)) or sizes[-1])
    A = asp.load(source).astype(np.float64)
    kernel = asp.compile("spmv", A, threads=3, config=config | {"threads": 3, "chunks": 4})
    for x in np.random.default_rng(0).random((20, A.shape[1])):
        np.testing.assert_allclose(kernel(x), A.to_scipy() @ x, atol=1e-12)
    assert set(sizes) == {x.nbytes if is_swept else 0}


@pytest.mark.parametrize("called_before", ["yes", ""])
def test_a_forked_child(called_before):
    run_python(
        """
        import os, signal, sys, numpy as np, torch
        torch.set_num_threads(2)
        torch.ones(10**6).sum()  # starts OpenMP's threads, which the child will not have

        def check(width):
            import autosparse as asp
            A = asp.load("gen:fem:side=6")
            X = np.ones((A.shape[1], width), np.float32)
            kernel = asp.compile("spmm", A, width=width, threads=2)
            for operand in (X, torch.from_numpy(X)):
                np.testing.assert_allclose(np.asarray(kernel(operand)), A.to_scipy() @ X, atol=1e-4)

        if sys.argv[1]:
            check(32)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            check(32)
            check(24)
            os._exit(0 if len(os.listdir("/proc/self/task")) > 1 else 3)
        assert os.waitpid(child, 0)[1] == 0
        check(32)
        """,
        called_before,
    )


def test_a_thread_that_outlives_the_main_one(tmp_path):
    (path := tmp_path / "m.mtx").write_text(
        "%%MatrixMarket matrix coordinate real general\n2 2 3\n2 2 1\n1 1 2\n2 1 3\n"
    )
    done = run_python(
        """
        import sys, threading, numpy as np, autosparse as asp
        asp.load("gen:fem:side=2") @ np.ones(24, np.float32)

        def late():
            threading.main_thread().join()
            kernel = asp.compile("spmv", asp.load(sys.argv[1]))
            print(kernel.origin, kernel(np.ones(2)))

        threading.Thread(target=late).start()
        """,
        str(path),
    )
    assert done.stdout == "predicted [2. 4.]\n", done.stderr


def test_all_allowed_cores_are_used_and_no_more():
    run_python("""
        import os, autosparse as asp
        A, cores = asp.load("gen:rmat:scale=16"), os.sched_getaffinity(0)
        used = asp.compile("spmm", A, width=64).config["threads"]
        assert used == asp.hardware.threads.allowed_threads() <= len(cores)
        os.sched_setaffinity(0, {min(cores)})
        assert asp.compile("spmm", A, width=64).config["threads"] == 1
    """)


def test_a_good_guest(db):
    done = run_python("""
        import logging, os, random, sys, warnings, numpy as np

        def state():
            root = logging.getLogger()
            return (os.sched_getaffinity(0), sys.excepthook, root.level, list(root.handlers),
                    random.getstate(), np.random.get_state()[1].tolist())

        before = state()
        import autosparse as asp
        A = asp.load("gen:fem:side=6")
        assert not {"tvm", "torch", "optuna", "xgboost", "sqlalchemy"} & set(sys.modules)
        A @ np.ones((A.shape[1], 32), np.float32)
        assert not {"optuna", "xgboost"} & set(sys.modules)
        assert not os.path.exists(os.environ["AUTOSPARSE_DB"])
        asp.tune("spmv", A, trials=2)
        assert state() == before
    """)
    assert (done.stdout, done.stderr) == ("", "")


def test_one_tensors_features_do_not_wait_for_anothers(monkeypatch):
    slow, quick = asp.SparseTensor(np.eye(3)), asp.SparseTensor(np.eye(4))
    features_of = asp.Features.of

    def beside_another_thread(pattern):
        if pattern is slow.pattern:
            pool.submit(lambda: quick.features).result(timeout=20)
        return features_of(pattern)

    monkeypatch.setattr(asp.Features, "of", beside_another_thread)
    with ThreadPoolExecutor(1) as pool:
        assert (slow.features.rows, quick.features.rows) == (3, 4)
