"""The operators that move entries, against TensorFlow's documented results and plain Python."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import matrices, random_matrix

import autosparse as asp

schedules = st.fixed_dictionaries({"threads": st.integers(1, 5), "chunks": st.integers(1, 3)})
sorted_or_not = st.one_of(matrices(), matrices().map(lambda A: asp.SparseTensor(A.to_scipy())))


def entries(A):
    return list(zip(*(axis.tolist() for axis in A.coords), A.values.tolist(), strict=True))


def assert_sound(A):
    """Its arrays are those that checking and sorting its entries would give."""
    fresh = asp.SparseTensor.from_coo(A.coords, shape=A.shape)
    assert A.pattern.fingerprint == fresh.pattern.fingerprint


@given(sorted_or_not, schedules)
def test_transpose(A, config):
    B = asp.compile("transpose", A, config=config, threads=5)()
    assert (B.shape, entries(B)) == (A.shape[::-1], [(j, i, a) for i, j, a in entries(A)])
    assert_sound(B)


@pytest.mark.parametrize("format", [None, "bsr", "ell"])
def test_transpose_with_an_empty_last_column(format):
    dense = np.array([[1.0, 0, 2, 0, 0], [0, 3, 0, 4, 0]])
    B = asp.transpose(asp.SparseTensor(dense).asformat(format))
    assert (B.shape, (B @ np.eye(2)).tolist()) == ((5, 2), dense.T.tolist())


def test_the_transpose_is_made_once():
    A = random_matrix(np.random.default_rng(0), 5, 7, 20)
    assert A.T is A.T and A.T.T is A


def test_fill_empty_rows_as_tensorflow():
    A = asp.SparseTensor.from_coo(([2, 0, 2], [3, 1, 0]), [1, 2, 3], shape=(3, 4))
    filled, empty = asp.fill_empty_rows(A, 9)
    assert entries(filled) == [(0, 1, 2), (1, 0, 9), (2, 3, 1), (2, 0, 3)]
    assert (empty.tolist(), filled.dtype) == ([False, True, False], A.dtype)


@given(sorted_or_not.filter(lambda A: A.shape[1]), schedules, st.sampled_from(["f4", "c16", "u1", "3f2"]))
def test_fill_empty_rows(A, config, dtype):
    values = np.empty(A.nnz, dtype)
    values.T[...] = np.arange(A.nnz) % 100
    A = A.with_values(values)
    filled, empty = asp.compile("fill_empty_rows", A, config=config, threads=5)(101)
    default = np.full(values.shape[1:], 101).tolist()
    rows = [[entry for entry in entries(A) if entry[0] == row] for row in range(A.shape[0])]
    assert entries(filled) == [entry for n, row in enumerate(rows) for entry in row or [(n, 0, default)]]
    assert empty.tolist() == [not row for row in rows]
    assert_sound(filled)


@given(sorted_or_not, schedules, st.data())
def test_reshape(A, config, data):
    rest, shape = A.shape[0] * A.shape[1], []
    for _ in range(data.draw(st.integers(0, 3))):
        shape.append(data.draw(st.sampled_from([n for n in range(1, max(rest, 3) + 1) if rest % n == 0])))
        rest //= shape[-1]
    at = data.draw(st.integers(0, len(shape)))
    B = asp.compile("reshape", A, shape=(*shape[:at], -1, *shape[at:]), config=config, threads=5)()
    assert B.shape == (*shape[:at], rest, *shape[at:])
    dense = np.zeros(B.shape)
    np.add.at(dense, B.coords, B.values)
    np.testing.assert_allclose(dense.reshape(A.shape), A.astype("f8").to_scipy().toarray())
    for other in (B, asp.SparseTensor.from_coo(B.coords, B.values, shape=B.shape)):
        back = asp.reshape(other, A.shape)
        assert entries(back) == entries(A)
        assert_sound(back)


def test_reshape_past_32_bits():
    A = asp.SparseTensor.from_coo(([99_999, 1], [99_998, 0]), [1.0, 2.0], shape=(100_000, 100_000))
    assert entries(asp.reshape(A, -1)) == [(10**10 - 2, 1), (100_000, 2)]
    assert entries(asp.reshape(A, (-1, 1))) == [(10**10 - 2, 0, 1), (100_000, 0, 2)]
    assert entries(asp.reshape(A, (10, -1))) == [(9, 10**9 - 2, 1), (0, 100_000, 2)]


def test_segments_as_tensorflow():
    arguments = [1, 2, 4], [0, 2, 2], [0, 0, 2]
    assert asp.segment_sum(*arguments, 4).tolist() == [5, 0, 4, 0]
    assert asp.segment_mean(*arguments, 4).tolist() == [2.5, 0, 4, 0]
    assert asp.segment_sqrt_n(*arguments).tolist() == [5 / 2**0.5, 0, 4]
    assert asp.segment_sum(np.ones((3, 2)), [], []).shape == (0, 2)


@given(st.integers(0, 2**16), st.integers(0, 60), st.sampled_from([0, 1, 7, 50_000]), st.sampled_from("iqB"))
def test_segments_as_embedding_bag(seed, segments, count, dtype):
    rng = np.random.default_rng(seed)
    data, indices = torch.tensor(rng.random((9, 3))), rng.integers(0, 9, count)
    ids = np.sort(rng.integers(0, segments + 1, count) // 2 * 2)
    offsets = torch.tensor(ids.searchsorted(np.arange(segments + 3)))
    expected = torch.nn.functional.embedding_bag(torch.tensor(indices), data, offsets, mode="mean")
    result = asp.segment_mean(data, torch.tensor(indices), ids.astype(dtype), segments + 3)
    torch.testing.assert_close(result, expected)


A = asp.SparseTensor(np.eye(3, 4, dtype=int))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: asp.reshape(A, (5, -1)), "12 elements"),
        (lambda: asp.reshape(A, (-1, -1)), "at most one -1"),
        (lambda: asp.reshape(A, (-3, -4)), "12 elements"),
        (lambda: asp.reshape(A, (3.0, 4)), "integers"),
        (lambda: asp.transpose(asp.reshape(A, -1)), "two axes"),
        (lambda: asp.fill_empty_rows(A, 0.5), "default must be a int64"),
        (lambda: asp.fill_empty_rows(A, [1, 2]), "default must broadcast"),
        (lambda: asp.fill_empty_rows(np.zeros((2, 0)), 1), "must have a column"),
        (lambda: asp.segment_sum([1.0], [0, 0], [1, 0], 2), "sorted, but 0 follows 1"),
        (lambda: asp.segment_sum([1.0], [0, 0], [-1, 0]), "at least 0"),
        (lambda: asp.segment_sum([1.0], [0, 0], [0, 2], 2), "below num_segments"),
        (lambda: asp.segment_sum([1.0], [0, 2**32], [0, 0]), r"below len\(data\)"),
        (lambda: asp.segment_sum([1.0], [0, -1], [0, 0]), r"below len\(data\)"),
        (lambda: asp.segment_sum([1.0], [0], [0, 0]), "an id for each"),
        (lambda: asp.segment_sum([1.0], [0.5], [0]), "indices must be integers"),
    ],
)
def test_bad_input_names_the_cause(call, cause):
    with pytest.raises(asp.AutosparseError, match=cause):
        call()


@given(st.integers(0, 2**16), st.sampled_from(["int32", "int64"]), st.sampled_from([0, 1, 32]), st.booleans())
def test_one_wrong_id_or_index_is_found_wherever_it_is(seed, dtype, width, in_ids):
    rng = np.random.default_rng(seed)
    count = rng.choice([2, 40, 60_000])
    indices, ids = rng.integers(0, 9, count, dtype), np.sort(rng.integers(0, 50, count, dtype))
    limits = np.iinfo(dtype)
    (ids if in_ids else indices)[rng.integers(count)] = rng.choice([-1, 50, limits.min, limits.max])
    with pytest.raises(asp.InputError, match="segment_ids must" if in_ids else "indices must"):
        asp.segment_sum(np.ones((9, width), np.float32), indices, ids, 50)


@pytest.mark.parametrize("dtype", ["float16", "int8", "float64"])
def test_segments_keep_the_dtype(dtype):
    total = asp.segment_sum(np.ones((1, 3), dtype), np.zeros(4100, int), np.arange(4100) // 4096)
    np.testing.assert_array_equal(total, np.array([[4096] * 3, [4] * 3]).astype(dtype), strict=True)
