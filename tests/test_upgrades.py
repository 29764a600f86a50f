"""Better kernels from the background, kernels for any width, and values that change at every step."""

import itertools
import threading
import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_product, matrices, random_matrix, run_python, workload_of

import autosparse as asp
from autosparse.backends.cpu.backend import CpuBackend
from autosparse.backends.defaults import with_defaults
from autosparse.dispatch import lookups, tiers
from autosparse.hardware.devices import host_cpu

X = np.random.default_rng(0).random((192, 16), np.float32)


@pytest.fixture
def A(monkeypatch):
    """Three calls repay an upgrade, for which the model names BSR."""
    monkeypatch.setattr(CpuBackend, "break_even", lambda self, workload: 3)
    monkeypatch.setattr(lookups, "predicted", lambda workload, *_: with_defaults({"format": "bsr"}, workload))
    return asp.load("gen:fem:side=4").astype("float32")


def tier_of(A):
    return A.structure.dispatcher.tier_for(workload_of(A, 16).signature, host_cpu())


def call_until_settled(A):
    deadline = time.monotonic() + 100
    assert_product(A @ X, A, X)
    while not tier_of(A).is_final:
        assert time.monotonic() < deadline
        assert_product(A @ X, A, X)
        time.sleep(0.002)
    return tier_of(A).kernel.plan.config.format


@pytest.mark.parametrize(("bsr_seconds", "winner"), [(0.5, "bsr"), (0.99, "csr"), (2, "csr")])
def test_an_upgrade_stays_only_if_it_is_clearly_faster(A, bsr_seconds, winner, monkeypatch):
    run = tiers._Contest.run

    def run_by_a_false_clock(contest, operands, out):
        for (kernel, _), seconds in zip(contest._contenders, contest._seconds, strict=True):
            seconds[:] = [bsr_seconds if kernel.plan.config.format == "bsr" else 1] * 9
        return run(contest, operands, out)

    monkeypatch.setattr(tiers._Contest, "run", run_by_a_false_clock)
    assert call_until_settled(A) == winner
    assert_product(A @ X, A, X)


def test_calls_go_on_while_an_upgrade_is_built_and_after_it_fails(A, monkeypatch):
    has_started, may_end = threading.Event(), threading.Event()

    def build(workload, config):
        has_started.set()
        may_end.wait(100)
        raise MemoryError

    monkeypatch.setattr(tiers, "_build", build)
    while not has_started.wait(0.01):
        A @ X
    for _ in range(20):
        assert_product(A @ X, A, X)
    assert not tier_of(A).is_final
    may_end.set()
    assert call_until_settled(A) == "csr"


def test_deterministic_algorithms_keep_the_first_kernel(A, monkeypatch):
    monkeypatch.setattr(tiers.service, "start", None)
    torch.use_deterministic_algorithms(True)
    try:
        assert len({(A @ X).tobytes() for _ in range(50)}) == 1
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_variable_gives_the_same_bits_in_every_run(monkeypatch):
    monkeypatch.setenv("AUTOSPARSE_DETERMINISTIC", "1")
    code = """
        import threading, numpy as np, autosparse as asp
        from autosparse.backends.cpu.backend import CpuBackend
        CpuBackend.break_even = lambda self, workload: 3
        A, X = asp.load("gen:fem:side=4"), np.random.default_rng(0).random((192, 16))
        print({(A @ X).tobytes().hex() for _ in range(50)}, threading.active_count())
    """
    assert (first := run_python(code).stdout) == run_python(code).stdout
    assert "," not in first and first.endswith("} 1\n")


def test_new_widths_compile_nothing(monkeypatch):
    A = random_matrix(rng := np.random.default_rng(1), 50, 40, 300)
    for number, width in enumerate(range(301, 441)):
        operand = rng.random((40, width), np.float32)
        assert_product(A @ operand, A, operand)
        if number == 1:
            monkeypatch.setattr("autosparse.runtime.service.run", None)


@settings(max_examples=15)
@given(A=matrices(), format=st.sampled_from([None, "sell"]), width=st.sampled_from([(), (3,), (24,)]))
def test_new_values_at_every_step(A, format, width):
    A, rng = A.asformat(format) if format else A, np.random.default_rng(0)
    operand = rng.random((A.shape[1], *width), np.float32)
    for calls in (1, 1, 12):
        A = A.with_values(values := rng.random(A.nnz, np.float32))
        for _ in range(calls):
            assert_product(A @ operand, A, operand)
        np.testing.assert_array_equal(A.values, values)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_recycled_memory_never_changes_a_live_tensor(is_sorted):
    A = random_matrix(rng := np.random.default_rng(2), 900, 900, 80_000)
    A, x, kept = asp.SparseTensor(A.to_scipy()) if is_sorted else A, np.ones(900, np.float32), []
    for keep in itertools.islice(itertools.cycle([None, "tensor", None, None, "view"]), 15):
        B = A.with_values(values := rng.random(A.nnz, np.float32))
        assert_product(B @ x, B, x)
        if keep:
            kept.append((B if keep == "tensor" else B.values[:], values.copy()))
        values[:] = np.nan
    for held, values in kept:
        np.testing.assert_array_equal(getattr(held, "values", held), values)


@pytest.mark.parametrize("step", [1, 2])
def test_values_that_are_not_copied(step):
    A, x = random_matrix(rng := np.random.default_rng(3), 40, 30, 200), np.ones(30, np.float32)
    values = rng.random(step * A.nnz, np.float32)[::step]
    B = A.with_values(values, copy=False)
    assert_product(B @ x, A.with_values(values), x)
    assert np.shares_memory(B.values, values) == (step == 1) and values.flags.writeable


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_a_large_result_is_recycled_only_when_no_view_of_it_is_left(convert):
    A = asp.SparseTensor.from_coo(([0], [0]), shape=(2**20, 1))
    operands = [convert(np.full((1, 8), n, np.float32)) for n in range(3)]
    first_row = (A @ operands[1])[0]
    (A @ operands[0])[...] = np.nan
    result = A @ operands[2]
    assert (first_row.tolist(), result[0].tolist(), float(result.sum())) == ([1] * 8, [2] * 8, 16)
