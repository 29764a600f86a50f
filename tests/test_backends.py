"""What the back ends promise to new formats and precisions, on both targets."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from cases import CASES, Case, assert_result, call
from support import generator_for, random_choices, random_gpu_choices, random_matrix

import autosparse as asp
from autosparse.api.request import KernelRequest
from autosparse.backends.defaults import default_config
from autosparse.dtypes import Precision, numpy_dtype
from autosparse.formats.base import Format, Stream
from autosparse.matrix.pattern import concatenated_ranges
from autosparse.measure.journal import workload_id


@pytest.fixture(params=["cpu", "cuda"])
def target(request):
    if request.param == "cuda":
        request.getfixturevalue("stand_in")
    return request.param


@pytest.fixture
def pairs():
    @dataclass(frozen=True)
    class Pairs(Format):
        """A row's entries from the last, two to a step."""

        name, levels = "pairs", ("dense", "compressed")

        def pack(self, rows):
            steps = (rows.lengths + 1) // 2
            ends = 2 * np.cumsum(steps)
            slots = ends[rows.row_of_entry] - 1 - concatenated_ranges(0 * steps, rows.lengths)
            indices = np.zeros(2 * steps.sum(), np.int32)
            indices[slots] = rows.columns
            return [Stream(steps, indices, slots)]

        def walk(self, row_block):
            step = row_block.each_step()
            for _ in range(2):
                step.read_value(0, step.read_column())

        def fill(self, features, order):
            return 1 + 0.5 / max(features.row_mean, 0.5)

        def __str__(self):
            return "pairs"


@pytest.mark.usefixtures("pairs")
@pytest.mark.parametrize(
    "case",
    [
        Case("spmv", {"x": ("n",)}),
        Case("gspmm", {"X": ("n", 9)}, {"reduce": "max"}),
        Case("sddmm", {"U": ("m", 8), "V": ("n", 8)}),
    ],
    ids=str,
)
def test_a_new_format_runs_on_both_targets(case, target):
    rng = generator_for(str(case), target)
    A = case.tensor(random_matrix(rng, 43, 101, 500), rng, "float32")
    choices = (
        random_choices(rng, "pairs")
        if target == "cpu"
        else random_gpu_choices(rng, "pairs") | {"partitions": 3}
    )
    kernel = asp.compile(case.op, A, target=target, config=choices, **case.declared() | case.params)
    operands = case.operands(A, rng, "float32")
    assert kernel.config.format == "pairs"
    assert_result(kernel(*operands), case, A, operands)


def test_each_array_has_its_own_dtype(target):
    """Float32 values times float16 operands give float32 sums, which float16 could not hold."""
    A = asp.SparseTensor(np.full((3, 5), 100_001, "float32"))
    usual = KernelRequest.of("spmm", A, width=8, dtype=None, format=None, params={}, target=target)
    precision = Precision(*map(numpy_dtype, ("float32", "float16", "float32", "float32")))
    workload = replace(usual.workload, signature=usual.workload.signature.with_precision(precision))
    result = replace(usual, workload=workload).kernel(default_config(workload), "default")(
        np.ones((5, 8), "f2")
    )
    assert (result.dtype, result.tolist()) == ("float32", [[500_005] * 8] * 3)
    half = replace(workload, signature=workload.signature.with_precision(Precision.of(np.dtype("float16"))))
    assert len({workload_id(each) for each in (usual.workload, workload, half)}) == 3


@pytest.mark.parametrize("op", ["softmax", "attention", "gspmm"])
def test_a_format_of_two_streams_without_padding(op):
    @dataclass(frozen=True)
    class Triples(Format):
        name, levels, pads = "test_triples", ("dense", "compressed"), False

        def pack(self, rows):
            place = concatenated_ranges(np.zeros_like(rows.lengths), rows.lengths)
            in_triple = place < np.repeat(rows.lengths // 3 * 3, rows.lengths)
            return [
                Stream(steps, rows.columns[chosen], np.arange(chosen.sum()), chosen)
                for steps, chosen in zip(divmod(rows.lengths, 3), (in_triple, ~in_triple), strict=True)
            ]

        def walk(self, row_block):
            for entries in (3, 1):
                step = row_block.each_step()
                for _ in range(entries):
                    step.read_value(0, step.read_column())

        def fill(self, features, order):
            return 1.0

        def __str__(self):
            return "CSR in triples"

    case, rng = next(case for case in CASES if case.op == op), np.random.default_rng(0)
    A = case.tensor(random_matrix(rng, 30, 20, 200), rng, "float32").asformat(Triples.name)
    operands = case.operands(A, rng, "float32")
    assert_result(call(case, A, operands), case, A, operands)
