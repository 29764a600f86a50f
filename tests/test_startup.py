"""What a new process imports and waits for, and how its first call bears an interrupt or a fork."""

import json
import os
import time

import numpy as np
import pytest
from support import run_cli, run_python

import autosparse as asp
from autosparse.backends.cpu.modules import load_code
from autosparse.runtime import service

SOURCE = "gen:fem:side=4"
PROGRAM = """
import json, sys, numpy as np
import autosparse as asp

A = asp.load(sys.argv[1]).astype("float32")
X = np.ones((A.shape[1], 8), np.float32)
kernels = [asp.compile("spmm", A, width=8), asp.compile("spmv", A, format="sell"), A.__matmul__]
for kernel, operand in zip(kernels, [X, X[:, 0], X[:, :3]]):
    np.testing.assert_allclose(kernel(operand), A.to_scipy() @ operand, atol=1e-4)
np.testing.assert_allclose(asp.aslinearoperator(A.to_scipy(), expected_calls=2).T @ X, A.T @ X, atol=1e-4)
heavy = {"tvm", "tvm_ffi", "xgboost", "optuna", "sqlalchemy", "torch"} & sys.modules.keys()
print(json.dumps([kernels[0].origin, dict(kernels[0].config), sorted(heavy)]))
"""


def run_program():
    time.sleep(0.1)  # a file that has only just changed is not trusted to stay as it is
    return json.loads(run_python(PROGRAM, SOURCE).stdout)


@pytest.fixture
def hide_libraries(tmp_path, monkeypatch):
    """Make the compiler, the model and the log's library fail to import, in helper processes too."""

    def hide():
        (folder := tmp_path / "hidden").mkdir()
        for name in ("tvm", "xgboost", "optuna", "sqlalchemy"):
            (folder / f"{name}.py").write_text(f"raise ModuleNotFoundError('No module named {name}')")
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")

    return hide


@pytest.mark.parametrize("is_logged", [False, True])
def test_a_filled_cache_needs_no_compiler_model_or_sql(is_logged, hide_libraries, db):
    if is_logged:
        asp.tune("spmm", asp.load(SOURCE).astype("float32"), width=8, trials=2)
    origin, _, heavy = first = run_program()
    assert (origin == "measured") == is_logged and not heavy
    hide_libraries()
    if is_logged:
        os.utime(db, (1e9, 1e9))  # as an archive or a container image may
    assert run_program() == first


def test_new_graphs_values_and_widths_without_the_compiler(hide_libraries, tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOSPARSE_CACHE", "relative")
    monkeypatch.chdir(tmp_path)
    code = """
        import os, sys, numpy as np, autosparse as asp
        rng = np.random.default_rng(0)
        for nnz, width in eval(sys.argv[1]):
            A = asp.SparseTensor.from_coo(rng.integers(0, 500, (2, nnz)), np.ones(nnz), shape=(500, 500))
            asp.compile("spmm", A, width=None, config="default")
            for X in (rng.random(500), rng.random(500), rng.random((500, width))):
                A = A.with_values(rng.random(nnz))
                np.testing.assert_allclose(A @ X, A.to_scipy() @ X)
            os.chdir("/")
    """
    run_python(code, "[(5000, 8)]")
    hide_libraries()
    run_python(code, "[(5000, 8), (5000, 24), (50_000, 3)]")


def test_a_first_product_compiles_no_packing_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOSPARSE_CACHE", str(tmp_path / "empty"))
    code = """
        import numpy as np, autosparse as asp
        from autosparse.backends.cpu.modules import load_pass
        A = asp.load("gen:fem:side=6")
        x, results = np.random.default_rng(0).random(A.shape[1], A.dtype), []
        for _ in range(2):
            results.append(asp.compile("spmv", A, config={"format": "bsr"})(x))
            print(load_pass.cache_info().currsize > 0)
        print(np.array_equal(*results))
    """
    assert run_python(code).stdout.split() == ["False", "True", "True"]


def test_a_missing_kernel_without_the_compiler(hide_libraries, tmp_path, monkeypatch):
    hide_libraries()
    monkeypatch.setenv("AUTOSPARSE_CACHE", str(tmp_path / "empty"))
    code = """
        import numpy as np, autosparse as asp
        try:
            asp.SparseTensor(np.eye(3)) @ np.ones(3)
        except asp.CompileError as error:
            print(error)
    """
    assert f"{tmp_path}/empty/kernels lacks a float64" in (message := run_python(code).stdout)
    assert "install apache-tvm" in message


def test_a_remembered_choice_follows_the_log():
    assert run_program()[0] != "measured"
    A = asp.load(SOURCE).astype("float32")
    winner = asp.tune("spmm", A, width=8, trials=2).config
    assert run_program()[:2] == ["measured", dict(winner)]
    assert run_cli("db", "prune", "--drop", "--name", "*").returncode == 0
    assert run_program()[0] != "measured"


def test_an_interrupt_of_the_first_call(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOSPARSE_CACHE", str(tmp_path / "empty"))
    code = """
        import os, signal, sys, threading, numpy as np, autosparse as asp
        A = asp.SparseTensor(np.eye(3))
        signal.signal(signal.SIGINT, signal.default_int_handler)  # which a background job lacks
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            A @ np.ones(3)
            signal.pause()
        except KeyboardInterrupt:
            print(A @ np.arange(3.0), "tvm" in sys.modules)
    """
    assert run_python(code).stdout == "[0. 1. 2.] False\n"


def test_a_fork_during_the_first_prediction(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOSPARSE_CACHE", str(tmp_path / "empty"))
    code = """
        import os, signal, threading, time, numpy as np, autosparse as asp
        A, answers = asp.load("gen:fem:side=4"), []

        def check():
            x = np.ones(A.shape[1], A.dtype)
            answers.append(np.allclose(asp.compile("spmv", A)(x), A.to_scipy() @ x, atol=1e-4))

        A.to_scipy(), asp.compile
        (thread := threading.Thread(target=check)).start()
        time.sleep(0.5)
        if (child := os.fork()) == 0:
            signal.alarm(100)
            check()
            os._exit(not answers[-1])
        thread.join()
        print(os.waitpid(child, 0)[1], answers)
    """
    assert run_python(code).stdout == "0 [True]\n"


def test_a_helper_process_that_has_ended_is_started_again(tmp_path, monkeypatch):
    A = asp.SparseTensor(np.eye(3))
    for folder in ("first", "second"):
        monkeypatch.setenv("AUTOSPARSE_CACHE", str(tmp_path / folder))
        load_code.cache_clear()
        assert asp.compile("spmv", A, config="default")(np.arange(3.0)).tolist() == [0, 1, 2]
        service._foreground._worker.kill()
