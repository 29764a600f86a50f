"""The contract on a GPU: the generated source, unchanged, runs against the stand-in."""

import numpy as np
import pytest
from cases import CASES, TOLERANCE, Case, assert_result
from support import generator_for, random_gpu_choices, random_matrix

import autosparse as asp
from autosparse.backends.cuda import modules as cuda
from autosparse.backends.cuda.backend import BACKEND
from autosparse.dtypes import numpy_dtype
from autosparse.formats import FORMATS
from autosparse.ops import operator_named

pytestmark = pytest.mark.usefixtures("stand_in")

WIDE = [Case("spmm", {"X": ("n", width)}) for width in (32, 200)] + [
    Case("sddmm", {"U": ("m", 328), "V": ("n", 328)})
]


def formats(case):
    formula = operator_named(case.op).bind(len(case.shapes), **case.params).formula
    return [name for name, format in FORMATS.items() if BACKEND.supports(format.usual(), formula)]


def compiled(case, A, **options):
    return asp.compile(case.op, A, target="cuda", **case.declared() | case.params | options)


@pytest.mark.parametrize(
    ("case", "format"), [(case, f) for case in CASES + WIDE for f in formats(case) if f != "ell"], ids=str
)
def test_random_configs(case, format):
    rng = generator_for(str(case), format, "cuda")
    dtype = numpy_dtype(str(rng.choice([*TOLERANCE, "float32", "float32"])))
    choices = random_gpu_choices(rng, "ell" if format == "sell" and rng.random() < 0.3 else format)
    for shape in ((43, 101, 500), (70, 230, 170)):
        A = case.tensor(random_matrix(rng, *shape), rng, dtype)
        kernel, operands = compiled(case, A, config=choices), case.operands(A, rng, dtype)
        assert_result(kernel(*operands), case, A, operands)
    for operand in operands[-1:]:  # padding and idle lanes read these, and must not spread them
        operand.flat[0], operand.flat[-1] = np.inf, np.nan
    assert_result(kernel(*operands), case, A, operands)


@pytest.mark.parametrize("case", {case.op: case for case in CASES}.values(), ids=str)
def test_the_default_on_degenerate_and_sorted_matrices(case):
    rng = generator_for(str(case))
    for shape in ((0, 0, 0), (0, 5, 0), (5, 0, 0), (4, 3, 0), (1, 1, 1), (40, 1, 30), (20, 50, 700)):
        A = case.tensor(asp.SparseTensor(random_matrix(rng, *shape).to_scipy()), rng, "float32")
        operands = case.operands(A, rng, "float32")
        assert_result(compiled(case, A)(*operands), case, A, operands)


@pytest.mark.parametrize("format", [name for name in FORMATS if name not in ("sbsr", "ubsr", "window")])
def test_every_cut_of_a_matrix_without_entries(format):
    config = {"format": format, "partitions": 2, "order": "length", "stage": True}
    for shape in ((0, 4), (5, 4)):
        kernel = asp.compile("spmm", np.zeros(shape, "f4"), width=8, target="cuda", config=config)
        np.testing.assert_array_equal(kernel(np.ones((4, 8), "f4")), np.zeros((shape[0], 8)))


@pytest.mark.parametrize(
    ("op", "shapes", "params"),
    [
        ("gspmm", {"X": ("n", "w"), "E": ("e", "w")}, {"message": "sub", "reduce": "max"}),
        ("sddmm", {"U": ("m", "w"), "V": ("n", "w")}, {}),
        ("attention", {"Q": ("m", "w"), "K": ("n", "w"), "V": ("n", "w")}, {}),
        ("linear", {"X": ("w", "n")}, {"relu": True}),
    ],
)
def test_one_kernel_for_any_width(op, shapes, params, monkeypatch):
    rng = generator_for(op)
    A = random_matrix(rng, 12, 40, 60)
    kernel = asp.compile(
        op, A, target="cuda", config={"longest": 8}, **params, **{"E": True} if "E" in shapes else {}
    )
    for features in ((2,), (1,), (7,), (130,), (3, 5)):
        for narrow in (None, list(shapes)[-1]):  # this operand's last axis is 1
            case = Case.at_width(op, shapes, params, features, narrow)
            operands = case.operands(A, rng, "float32")
            assert_result(kernel(*operands), case, A, operands)
            monkeypatch.setattr(cuda, "source_of", None)


@pytest.mark.parametrize("longest", [0, 1])
def test_softmax_is_stable(longest):
    scores = np.float32([[1000, 1000], [-1e30, -1e30], [-np.inf, 3], [np.nan, 3], [-np.inf, -np.inf]])
    A = asp.SparseTensor.from_coo((np.repeat(range(5), 2), [0] * 10), scores.ravel(), shape=(5, 1))
    weights = asp.compile("softmax", A, target="cuda", config={"longest": longest})().values
    np.testing.assert_array_equal(weights, [0.5] * 4 + [0, 1] + [np.nan] * 4)


def test_integers_and_exact_constants():
    A = asp.SparseTensor(np.array([[2**40, 3], [0, 0]]))
    assert asp.compile("spmv", A, dtype="int64", target="cuda")(np.array([2**20, 1])).tolist() == [
        2**60 + 3,
        0,
    ]
    thirds = asp.compile("gspmm", np.eye(1), width=1, message=lambda x, e: x * (1 / 3), target="cuda")
    assert thirds(np.ones((1, 1))).item() == 1 / 3


@pytest.mark.parametrize(
    ("op", "args"), [("transpose", ()), ("reshape", ((50, -1),)), ("fill_empty_rows", (9,))]
)
def test_structural_operators(op, args, stand_in):
    given = random_matrix(np.random.default_rng(0), 70, 30, 500)
    for A in (given, asp.SparseTensor(given.to_scipy())):
        results = asp.compile(op, A, target="cuda")(*args), getattr(asp, op)(A, *args)
        ours, theirs = (r if isinstance(r, tuple) else (r,) for r in results)
        np.testing.assert_equal(
            *([*r[0].coords, r[0].values, r[0].pattern.indptr, *r[1:]] for r in (ours, theirs))
        )


@pytest.mark.parametrize(
    "case",
    [
        Case("spmv", {"x": ("n",)}),
        Case("spmm", {"X": ("n", 96)}),
        Case("attention", {"Q": ("m", 2, 8), "K": ("n", 2, 8), "V": ("n", 2, 8)}),
        Case("softmax", {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("merge", ["block", "launch"])
def test_rows_on_both_sides_of_every_count_of_pieces(case, merge):
    rng = generator_for(str(case))
    lengths = rng.permutation([4 * 2**n + extra for n in range(7) for extra in (-1, 0, 1)] + [0, 0, 1, 700])
    coords = np.repeat(np.arange(len(lengths)), lengths), rng.integers(90, size=lengths.sum())
    A = case.tensor(asp.SparseTensor.from_coo(coords, shape=(len(lengths), 90)), rng, "float32")
    config = {"longest": 4, "feature_lanes": 8, "entry_lanes": 2, "vectors": 1, "warps": 4, "merge": merge}
    operands = case.operands(A, rng, "float32")
    for order in ("natural", "length"):
        kernel = compiled(case, A, config=config | {"order": order})
        assert kernel.config["merge"] == merge
        assert_result(kernel(*operands), case, A, operands)


@pytest.mark.parametrize(
    ("barrier", "number", "config"),
    [("__syncwarp", n, {"stage": True, "longest": 0}) for n in range(2)]
    + [("__syncthreads", 1, {"stage": False, "longest": 8})],
)
def test_the_stand_in_catches_a_missing_barrier(barrier, number, config, monkeypatch, tmp_path):
    rng, case = np.random.default_rng(0), Case("spmm", {"X": ("n", 32)})
    A = random_matrix(rng, 8, 50, 600)
    operands, whole = case.operands(A, rng, "float32"), cuda.source_of

    def without_barrier(spec):
        lines = whole(spec).splitlines()
        del lines[[n for n, line in enumerate(lines) if barrier in line][number]]
        return "\n".join(lines)

    assert_result(compiled(case, A, config=config)(*operands), case, A, operands)
    monkeypatch.setenv("AUTOSPARSE_CACHE", str(tmp_path))
    monkeypatch.setattr(cuda, "source_of", without_barrier)
    monkeypatch.setattr(cuda, "load_binary", cuda.load_binary.__wrapped__)
    with pytest.raises(AssertionError, match="Not equal"):
        assert_result(compiled(case, A, config=config)(*operands), case, A, operands)
