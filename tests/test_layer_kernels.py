import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from autosparse.backends.codegen import compiler
from autosparse.backends.cpu.layers.codegen.kernel import generate
from autosparse.backends.cpu.layers.layout import TiledMatrix
from autosparse.backends.cpu.layers.spec import Call, Geometry
from autosparse.backends.cpu.layers.weight import LayerWeight
from autosparse.backends.cpu.layers.witness import Witness
from autosparse.dtypes import numpy_dtype
from autosparse.hardware.devices import device_for, host_cpu
from autosparse.hardware.isa import MACHINE

PRECISIONS = ("int8", "bfloat16", "float32")
CALL = Call("float32", "float32", "float32")
seeds = st.integers(0, 2**32 - 1)


def device_named(name):
    if name == "host":
        return host_cpu()
    if MACHINE != "x86_64":
        pytest.skip("it is an x86 processor")
    avx2 = device_for("x86-64-v3")
    return avx2 if name == "avx2" else replace(avx2, isa="sse", llvm_name="x86-64", flags=())


def random_weight(rng, shape, precision, block=1):
    """Small integers, in rows that are empty, full or in between."""
    densities = rng.choice([0, 0.02, 0.2, 0.2, 1], (shape[0], *[1] * (len(shape) - 1)))
    is_kept = (rng.random(shape) < densities).repeat(block, 1)[:, : shape[1]]
    return (rng.integers(-127, 128, shape) * is_kept).astype(numpy_dtype(precision))


def packed(values, device, **choices):
    scales = np.full(len(values), 0.5, np.float32) if values.dtype == np.int8 else None
    weight = LayerWeight.of(values, scales, device, 3)
    return weight.with_config(weight.config.replace(**choices)), 1 if scales is None else 0.5


def run(weight, stages, bias, X, shape):
    """Return the result, after checking that nothing beside it was written."""
    memory = np.full(np.prod(shape) + 128, 7, np.float32)
    weight.program(stages)((bias, X, memory[64:-64]))
    assert (memory[:64] == 7).all() and (memory[-64:] == 7).all()
    return memory[64:-64].reshape(shape)


@given(seeds, st.sampled_from(PRECISIONS), st.booleans(), st.integers(1, 300), st.integers(1, 600))
def test_packing_loses_nothing(seed, precision, blocks, rows, columns):
    rng = np.random.default_rng(seed)
    dense = random_weight(rng, (rows, columns), precision)
    matrix = TiledMatrix.of(dense, int(rng.choice([16, 48, 256])), int(rng.choice([64, 256])), blocks)
    np.testing.assert_array_equal(matrix.to_dense(), dense)


@pytest.mark.parametrize(
    ("device", "precision", "blocks"),
    [
        *(("host", precision, False) for precision in PRECISIONS),
        ("host", "int8", True),
        ("host", "bfloat16", True),
        ("avx2", "int8", False),
        ("avx2", "bfloat16", False),
        ("sse", "int8", False),
    ],
)
@given(seed=seeds, rows=st.integers(1, 900), columns=st.integers(0, 300), tokens=st.integers(1, 150))
def test_linear_layers_are_exact_on_integers(device, precision, blocks, seed, rows, columns, tokens):
    """Each token's largest element is 127 times a power of two, so that no precision has to round."""
    rng, columns = np.random.default_rng(seed), 2 * columns + 1
    values = random_weight(rng, (rows, columns), precision, 4 if blocks else 1)
    X = rng.integers(-127, 128, (tokens, columns)).astype(np.float32)
    values[0], X[0], X[:, -1] = -127, 127, -127  # which saturates an inexact dot product
    X *= 2.0 ** rng.integers(-3, 4, (tokens, 1))
    bias = rng.integers(-9, 9, rows).astype(np.float32)
    weight, scale = packed(values, device_named(device), blocks=blocks)
    result = run(weight, weight.linear(CALL, tokens), bias, X, (tokens, rows))
    np.testing.assert_allclose(result, X @ values.astype(float).T * scale + bias, rtol=3e-7, atol=1e-4)


@pytest.mark.parametrize(
    ("device", "precision"), [*(("host", precision) for precision in PRECISIONS), ("avx2", "float32")]
)
@given(seed=seeds, is_same=st.booleans())
def test_convolutions_match_torch(device, precision, seed, is_same):
    rng = np.random.default_rng(seed)
    taps, stride, dilation, before, after = (
        tuple(map(int, rng.integers(*limits, 2))) for limits in ((1, 4), (1, 4), (1, 3), (0, 3), (0, 3))
    )
    if is_same:
        taps, stride, before, after = (3, 3), (1, 1), dilation, dilation
    geometry, channels = Geometry(stride, before, after, dilation), rng.integers(1, 40)
    values = random_weight(rng, (rng.integers(1, 70), channels, *taps), precision)
    X = rng.integers(-127, 128, (rng.integers(1, 3), channels, *rng.integers(5, 15, 2))).astype(np.float32)
    X[:, 0] = 127
    bias = rng.integers(-9, 9, len(values)).astype(np.float32)
    weight, scale = packed(values, device_named(device), blocks=False)
    padded = functional.pad(torch.tensor(X).double(), (before[1], after[1], before[0], after[0]))
    filters = torch.tensor(values.astype(float)) * scale
    expected = functional.conv2d(padded, filters, torch.tensor(bias).double(), stride, 0, dilation)
    result = run(weight, weight.convolution(CALL, X.shape, geometry), bias, X, expected.shape)
    np.testing.assert_allclose(result, expected, rtol=3e-7, atol=1e-4)
    np.testing.assert_array_equal(weight.values(), values)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_token_that_is_not_finite_spoils_only_its_own_results(precision):
    rng = np.random.default_rng(0)
    weight, _ = packed(random_weight(rng, (40, 35), precision), host_cpu(), blocks=False)
    X, bias = rng.standard_normal((66, 35), np.float32), np.ones(40, np.float32)
    X[1, 0], X[2, 34], X[65, 5], X[3], X[4] = np.nan, np.inf, -np.inf, 0, 1e-42
    result = run(weight, weight.linear(CALL, 66), bias, X, (66, 40))
    assert np.isnan(result[[1, 2, 65]]).all() and np.isfinite(np.delete(result, [1, 2, 65], 0)).all()
    assert (result[3:5] == 1).all()


@pytest.mark.parametrize("name", ["relu", "gelu", "gelu_tanh", "silu"])
def test_activations_match_torch(name):
    points = np.array([*np.linspace(-12, 12, 397), -1e30, 1e30, -200, np.nan], np.float32)
    weight, _ = packed(np.zeros((len(points), 1), np.float32), host_cpu())
    stages = weight.linear(CALL._replace(activation=name), 1)
    result = run(weight, stages, points, np.ones((1, 1), np.float32), points.shape)
    options = {"approximate": "tanh"} if name == "gelu_tanh" else {}
    expected = getattr(functional, name.partition("_")[0])(torch.tensor(points).double(), **options)
    np.testing.assert_allclose(result, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("precision", "has_dot", "instruction"),
    [("int8", True, "sdot"), ("int8", False, "mla"), ("bfloat16", True, "bfdot")],
)
def test_arm_kernels_use_its_instructions(precision, has_dot, instruction, monkeypatch):
    device = replace(host_cpu(), isa="neon")
    monkeypatch.setattr(
        type(device), "widest", lambda self, operation: 128 * (has_dot and "dot" in operation)
    )
    weight, _ = packed(np.ones((16, 16), numpy_dtype(precision)), device, blocks=False)
    [stage] = weight.linear(CALL, 64)
    target = {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "neoverse-v1" if has_dot else "generic"}
    assembly = compiler.build(generate(stage.spec), target).inspect_source("asm")
    assert re.search(rf"\b{instruction}\tv\d+\.4s", assembly)


@given(seeds, st.sampled_from(["float32", "bfloat16", "bool"]), st.integers(1, 9000))
def test_a_witness_sees_every_edit(seed, dtype, size):
    rng = np.random.default_rng(seed)
    array = (rng.standard_normal(size) * (rng.random(size) < 0.1)).astype(numpy_dtype(dtype))
    witness = Witness(array, np.flatnonzero(array != 0), is_whole=True)
    assert witness.matches(array.ctypes.data)
    for cell in (0, size - 1, *rng.integers(size, size=5), *np.flatnonzero(array != 0)[:3]):
        for edited in (array.copy(), np.roll(array, 1)):
            edited[cell] = rng.choice([0, 1, -array[cell].astype(float)])
            assert witness.matches(edited.ctypes.data) == (edited == array).all()
