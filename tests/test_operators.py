"""The contract for every operator that computes: any format, config, dtype and shape gives one answer."""

import numpy as np
import pytest
import torch
from cases import CASES, REFERENCES, TOLERANCE, Case, assert_result, call
from support import generator_for, random_choices, random_matrix

import autosparse as asp
from autosparse.api.request import KernelRequest
from autosparse.backends.cpu.backend import BACKEND
from autosparse.backends.defaults import default_config
from autosparse.dtypes import numpy_dtype
from autosparse.measure.checks import WrongAnswer
from autosparse.ops import OPERATORS

BUILT_IN = ["csr", "bsr", "sell", "ell", "dia", "grouped", "sbsr", "ubsr", "window"]
DECLARED = ["test_csc", "test_dcsr", "test_dcsc", "test_coo"]

every_case = pytest.mark.parametrize("case", CASES, ids=str)


def compiled(case, A, **options):
    return asp.compile(case.op, A, threads=5, **case.declared() | case.params | options)


def test_an_operator_with_no_function_of_its_own_is_listed(monkeypatch):
    monkeypatch.setitem(OPERATORS, "new_operator", OPERATORS["spmm"])
    assert {"new_operator", "spgemm", "solve_triangular", "tune"} <= set(dir(asp))


def test_every_operator_has_a_case():
    structural = {"transpose", "reshape", "fill_empty_rows", "spgemm", "solve_triangular"}
    built_in = {name for name in OPERATORS if hasattr(asp, name)}
    assert {case.op for case in CASES} == set(REFERENCES) == built_in - structural


@every_case
@pytest.mark.parametrize("format", BUILT_IN + DECLARED)
@pytest.mark.usefixtures("declared_formats")
def test_random_configs(case, format):
    rng = generator_for(str(case), format)
    dtype = numpy_dtype(str(rng.choice([*TOLERANCE, "float32", "float32"])))
    choices = random_choices(rng, format)
    for shape in ((131, 301, 3000), (37, 530, 150)):
        A = case.tensor(random_matrix(rng, *shape), rng, dtype)
        if case.op in ("softmax", "attention") and format in ("test_csc", "test_dcsc", "test_coo"):
            with pytest.raises(
                asp.InputError, match=f"format must be one of csr.* for {case.op} on the CPU, got '{format}'"
            ):
                compiled(case, A, config=choices)
            return
        operands = case.operands(A, rng, dtype)
        assert_result(compiled(case, A, config=choices)(*operands), case, A, operands)


@every_case
def test_the_function_on_degenerate_and_sorted_matrices(case):
    rng = generator_for(str(case))
    for shape in (
        (0, 0, 0),
        (0, 5, 0),
        (5, 0, 0),
        (4, 3, 0),
        (1, 1, 1),
        (1, 40, 30),
        (40, 1, 30),
        (60, 50, 900),
    ):
        given = random_matrix(rng, *shape)
        for pattern in (given, asp.SparseTensor(given.to_scipy())):
            A = case.tensor(pattern, rng, "float32")
            operands = case.operands(A, rng, "float32")
            assert_result(call(case, A, operands), case, A, operands)


@every_case
def test_torch_in_torch_out(case):
    rng = generator_for(str(case))
    A = case.tensor(random_matrix(rng, 60, 50, 900), rng, "float32")
    operands = case.operands(A, rng, "float32")
    result = call(case, A.with_values(torch.tensor(A.values)), list(map(torch.from_numpy, operands)))
    result = result.values if isinstance(result, asp.SparseTensor) else result
    assert_result(result.numpy(), case, A, operands)


@every_case
@pytest.mark.parametrize("format", ["sell", "bsr"])
def test_padding_spreads_no_infinity(case, format):
    rng = generator_for(str(case), format)
    A = case.tensor(random_matrix(rng, 30, 40, 120), rng, "float32")
    operands = case.operands(A, rng, "float32")
    for operand in operands[-1:]:
        operand.flat[0], operand.flat[-1] = np.inf, np.nan
    assert_result(compiled(case, A, format=format)(*operands), case, A, operands)


@pytest.mark.parametrize("format", ["csr", "sell"])
@pytest.mark.parametrize(
    ("op", "shapes", "params"),
    [
        ("spmm", {"X": ("n", "w")}, {}),
        ("gspmm", {"X": ("n", "w"), "E": ("e", "w")}, {"message": "sub", "reduce": "max"}),
        ("sddmm", {"U": ("m", "w"), "V": ("n", "w")}, {}),
        ("gsddmm", {"U": ("m", "w"), "V": ("n", "w")}, {"message": "div"}),
        ("attention", {"Q": ("m", "w"), "K": ("n", "w"), "V": ("n", "w")}, {"scale": 0.5}),
        ("linear", {"X": ("w", "n")}, {"relu": True}),
        ("segment_mean", {"data": ("n", "w")}, {}),
    ],
)
def test_one_kernel_for_any_width(op, shapes, params, format, monkeypatch):
    rng = generator_for(op, format)
    A = random_matrix(rng, 30, 40, 200)
    kernel = asp.compile(op, A, format=format, **params, **({"E": True} if "E" in shapes else {}))
    monkeypatch.setattr("autosparse.backends.cpu.modules.load_code", None)
    for features in ((1,), (2,), (7,), (8,), (64,), (127,), (200,), (3, 5), (0,)):
        for narrow in (None, *shapes):  # this operand's last axis is 1
            case = Case.at_width(op, shapes, params, features, narrow)
            operands = case.operands(A, rng, "float32")
            assert_result(kernel(*operands), case, A, operands)


@every_case
def test_the_tuner_accepts_a_right_kernel_and_catches_entries_in_the_wrong_row(case):
    rng = generator_for(str(case))
    A = case.tensor(random_matrix(rng, 30, 40, 60), rng, "float32")
    arguments = case.declared() | case.params
    width = arguments.pop("width", None)
    workload = KernelRequest.of(case.op, A, width=width, dtype=None, format=None, params=arguments).workload
    bench, config = BACKEND.bench(workload, 0), default_config(workload)
    bench.verified(config)
    workload.pattern.indptr[1:-1] = np.maximum(workload.pattern.indptr[1:-1] - 1, 0)
    with pytest.raises(WrongAnswer):
        bench.verified(config)
