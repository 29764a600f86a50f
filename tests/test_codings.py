"""Values in fewer bytes: found exactly, used by every format, and never a cause of a wrong answer."""

import numpy as np
import pytest
from replay import Replay
from support import assert_product, generator_for, logged, random_choices, random_matrix, workload_of

import autosparse as asp
from autosparse.api.request import KernelRequest
from autosparse.backends.cpu.backend import BACKEND
from autosparse.backends.cpu.values import pack_values
from autosparse.backends.defaults import with_defaults
from autosparse.backends.space import Space
from autosparse.formats import FORMATS
from autosparse.matrix.codings import CODINGS, narrowest_coding
from autosparse.measure.checks import Check
from autosparse.model.cost import CostModel
from autosparse.model.prediction import Predictor
from autosparse.records.cases import Case, History
from autosparse.runtime.values import Values
from autosparse.schedule.pin import Pin

TRAITS = {
    "equal": lambda rng, n: np.full(n, 0.3),
    "int8": lambda rng, n: rng.integers(-128, 128, n) / 4,
    "table": lambda rng, n: rng.choice([0, *rng.uniform(-1, 1, 15)], n),
    "int16": lambda rng, n: rng.integers(-(2**15), 2**15, n),
    "bfloat16": lambda rng, n: rng.integers(-255, 256, n) * 2.0 ** rng.integers(-20, 20, n),
    "float32": lambda rng, n: rng.uniform(-1, 1, n).astype("float32"),
}
each_coding = pytest.mark.parametrize("coding", CODINGS)


def with_trait(coding, rng, dtype="float64", shape=(131, 301, 3000)):
    A = random_matrix(rng, *shape)
    return A.with_values(TRAITS[coding](rng, A.nnz).astype(dtype))


@each_coding
@pytest.mark.parametrize("outlier", [np.pi, np.nan])
def test_one_value_in_many_breaks_a_trait(coding, outlier):
    values = TRAITS[coding](generator_for(coding), 200_000).astype("float64")
    assert narrowest_coding(values) == coding
    values[-3] = outlier
    assert CODINGS[coding].encode(values) is None


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_edges_of_each_range(dtype):
    def coding_of(*more):
        return narrowest_coding(np.array([*range(20), *more], dtype))

    assert [coding_of(n) for n in (127, -128, 128, -129, 32767)] == ["int8", "int8", *["int16"] * 3]
    assert [coding_of(n) for n in (32768, np.inf)] == ["bfloat16"] * 2
    assert coding_of(32769) == ("float32" if dtype == "float64" else None)
    assert narrowest_coding(np.zeros(3, dtype)) == narrowest_coding(np.full(3, np.inf, dtype)) == "equal"


@each_coding
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_with_and_without_the_trait(coding, format):
    rng = generator_for(coding, format)
    dtype = "float64" if coding == "float32" else rng.choice(["float32", "float64"])
    A = with_trait(coding, rng, dtype)
    workload = workload_of(A, threads=3)
    kernel = BACKEND.build(
        workload, with_defaults(random_choices(rng, format) | {"coding": coding}, workload)
    )
    if not kernel.plan.spec.format.by_columns:
        assert kernel.plan.config["coding"] == coding and pack_values(kernel, A.stored)["is_coded"][0]
    x, y = rng.uniform(-1, 1, A.shape[1]).astype(dtype), np.empty(A.shape[0], dtype)
    for values in (A.values, rng.uniform(-1, 1, A.nnz).astype(dtype)):
        BACKEND.bind(kernel, Values(values)).program(workload.operand_shapes)([x], y)
        assert_product(y, A.with_values(values), x)
    x[0], x[7], x[-1] = np.inf, np.nan, -np.inf
    assert_product(asp.compile("spmv", A, config=kernel.plan.config, threads=3)(x), A, x)


@pytest.mark.parametrize(("dtype", "bits"), [("float32", 512), ("float32", 256), ("float64", 512)])
def test_a_table_in_registers(dtype, bits):
    rng = generator_for(dtype, bits)
    A, config = with_trait("table", rng, dtype), {"format": "dia", "slice_height": 16, "vector_bits": bits}
    kernel, x = asp.compile("spmv", A, config=config), rng.uniform(-1, 1, A.shape[1]).astype(dtype)
    assert kernel.config["coding"] == "table"
    assert_product(kernel(x), A, x)


@pytest.mark.parametrize("format", ["csr", "sell"])
@pytest.mark.parametrize("value", [0.0, np.inf, None])
def test_equal_values_that_are_special_or_absent(format, value):
    rng = generator_for(format)
    A = random_matrix(rng, 40, 50, 300)
    A = asp.SparseTensor.from_coo(A.coords, None if value is None else np.full(A.nnz, value), shape=A.shape)
    kernel = asp.compile("spmv", A, config={"format": format, "coding": "equal"})
    x = rng.uniform(0.5, 1, 50).astype(kernel.dtype)
    assert_product(kernel(x), A, x)


@pytest.mark.parametrize("format", ["csr", "grouped"])
@pytest.mark.parametrize("width", [None, 24])
def test_spmm_stores_no_equal_values(format, width):
    rng = generator_for(format, width)
    A, X = with_trait("equal", rng), rng.uniform(-1, 1, (301, 24))
    kernel = asp.compile("spmm", A, width=width, config=random_choices(rng, format) | {"coding": "equal"})
    assert len(pack_values(kernel._packed, A.stored)["values"]) == 1
    assert_product(kernel(X), A, X)
    kernel.serve_functions()
    B = A.with_values(rng.uniform(-1, 1, A.nnz))
    for _ in range(12):
        assert_product(B @ X, B, X)


@each_coding
def test_trials_are_measured_on_values_with_the_trait(coding):
    workload = workload_of(with_trait(coding, generator_for(coding)))
    assert CODINGS[coding].encode(Check(workload, seed=0).values)


def test_each_trait_has_its_own_record_and_any_record_serves(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOSPARSE_DB", str(db := tmp_path / "log.db"))
    rng = np.random.default_rng(0)
    counts = with_trait("int8", rng)
    plain, ones = (counts.with_values(v) for v in (rng.uniform(-1, 1, counts.nnz), np.ones(counts.nnz)))
    space = {"formats": ["sell"], "knobs": {"coding": ["int8"]}}
    asp.tune("spmv", counts, trials=2, format="sell", space=space)
    record = asp.best("spmv", counts, format="sell")
    assert record.params == {"value traits": "int8"} and record.config["coding"] == "int8"
    assert "codes" in asp.source(record)
    assert asp.best("spmv", plain, format="sell").id == record.id
    asp.tune("spmv", plain, trials=2, format="sell")
    assert len(logged(db, "workloads")) == 2 and asp.best("spmv", counts).id == record.id
    assert asp.best("spmv", plain).params == asp.best("spmv", ones).params == {}
    x = rng.uniform(-1, 1, counts.shape[1])
    for A, coding in ((counts, "int8"), (plain, None), (ones, "equal")):
        kernel = asp.compile("spmv", A, format="sell")
        assert (kernel.origin, kernel.config.get("coding")) == ("measured", coding)
        assert_product(kernel(x), A, x)


def test_new_values_that_lose_the_trait_on_the_served_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOSPARSE_DB", str(tmp_path / "log.db"))
    rng = np.random.default_rng(1)
    A, x = with_trait("equal", rng), rng.uniform(-1, 1, 301)
    asp.compile("spmv", A, config={"coding": "equal"}).serve_functions()
    for B in (A, A.with_values(rng.uniform(-1, 1, A.nnz)), A.with_values(np.full(A.nnz, 2.0))):
        for _ in range(12):
            assert_product(B @ x, B, x)


def test_an_exported_kernel_holds_the_codes(tmp_path):
    rng = np.random.default_rng(2)
    A, x = with_trait("table", rng), rng.uniform(-1, 1, 301)
    request = KernelRequest.of("spmv", A, width=None, dtype=None, format=None, params={})
    (tmp_path / "k.npz").write_bytes(request.export(with_defaults({"format": "sell"}, request.workload)))
    kernel = asp.load_kernel(tmp_path / "k.npz")
    assert kernel.config["coding"] == "table"
    assert_product(kernel(x), A, x)


def test_a_model_that_never_saw_the_knob_still_predicts_coded_values():
    A = asp.load("gen:stencil:side=200")
    replay, workload = Replay("spmv"), workload_of(A.with_values(np.ones(A.nnz, "float32")))
    model = CostModel().trained_on([History(Case.of(replay.workload), replay.ratios)])
    assert model.has_never_seen("coding") and model.has_never_seen("format window")
    pinned = Predictor(model, workload, Space(workload, Pin("sell"))).best().config
    assert pinned["coding"] == workload.coding is not None
    free = Predictor(model, workload, Space(workload, Pin())).top_ranked()
    assert not model.has_never_seen(f"format {free.format}")
