"""Kernels that are written to a file, and loaded where there is no compiler."""

import json

import numpy as np
import pytest
from cases import CASES, assert_result
from support import cli, generator_for, random_choices, random_matrix, run_python

import autosparse as asp
from autosparse.api.request import KernelRequest
from autosparse.backends.defaults import with_defaults


@pytest.mark.parametrize("case", {case.op: case for case in CASES if case.op != "add"}.values(), ids=str)
def test_every_operator(case, tmp_path):
    rng, params = generator_for(str(case)), case.declared() | case.params
    A = case.tensor(random_matrix(rng, 60, 50, 900), rng, "float32")
    job = KernelRequest.of(
        case.op, A, width=params.pop("width", None), dtype=None, format=None, params=params, threads=3
    )
    choices = random_choices(rng, str(rng.choice(["csr", "sell"]))) | {"split": "entries", "threads": 3}
    (tmp_path / "k").write_bytes(job.export(with_defaults(choices, job.workload)))
    operands = case.operands(A, rng, "float32")
    for operand in operands[-1:]:
        operand.flat[0] = np.inf
    assert_result(asp.load_kernel(tmp_path / "k")(*operands), case, A, operands)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUTOSPARSE_CACHE", str(folder))
        done = cli(
            "export", "gen:fem:side=4", "--width", 8, "-o", folder / "k", "--db", folder / "db", "--json"
        )
    assert json.loads(done.stdout)["origin"] == "predicted"
    return folder / "k"


def test_loading_needs_no_compiler_and_no_log(file):
    code = """
        import os, sys
        os.environ["PATH"] = ""
        sys.modules.update(dict.fromkeys(["tvm", "torch", "sqlalchemy", "optuna", "xgboost"]))
        import numpy as np, autosparse as asp
        print(asp.load_kernel(sys.argv[1])(np.ones((192, 8), "float32"))[:, 3].tolist())
    """
    expected = asp.load("gen:fem:side=4").to_scipy().sum(axis=1)
    np.testing.assert_allclose(json.loads(run_python(code, str(file)).stdout), expected, atol=1e-4)


def test_a_processor_that_lacks_its_instructions(file, monkeypatch):
    monkeypatch.setattr("autosparse.runtime.exported.instructions", set)
    monkeypatch.setattr("autosparse.runtime.ffi.Module.from_library", None)
    with pytest.raises(asp.InputError, match="which this processor lacks"):
        asp.load_kernel(file)


def test_bad_files_and_operands(file, tmp_path):
    whole = file.read_bytes()
    for content in (b"", b"hello", whole[: len(whole) // 2], whole[:5000] + b"!!!!" + whole[5004:]):
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(asp.InputError, match="bad: not a"):
            asp.load_kernel(tmp_path / "bad")
    for X, cause in ((np.ones((192, 9), "f4"), r"shape \(192, 8\)"), (np.ones((192, 8)), "must be float32")):
        with pytest.raises(asp.AutosparseError, match=cause):
            asp.load_kernel(file)(X)


def test_loading_again_and_again_takes_no_more_threads_or_libraries(tmp_path):
    A = asp.load("gen:fem:side=4")
    job = KernelRequest.of("spmm", A, width=8, dtype=None, format=None, params={}, threads=3)
    (tmp_path / "k").write_bytes(job.export(with_defaults({"threads": 3}, job.workload)))
    code = """
        import gc, os, sys, numpy as np, autosparse as asp
        from autosparse.runtime import exported
        exported.allowed_threads = lambda: 3

        def usage_after(loads):
            for _ in range(loads):
                total = asp.load_kernel(sys.argv[1])(np.ones((192, 8), "float32")).sum()
            gc.collect()
            return total, len(os.listdir("/proc/self/task")), open("/proc/self/maps").read().count(".so")

        assert (first := usage_after(1)) == (later := usage_after(20)), (first, later)
    """
    run_python(code, str(tmp_path / "k"))
