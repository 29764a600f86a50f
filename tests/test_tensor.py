import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from support import matrices, random_matrix

import autosparse as asp

DENSE = np.array([[1.0, 0, 2, 0], [0, 0, 0, 0], [0, 3, 0, 4], [5, 0, 0, 0]])


@pytest.mark.parametrize(
    "convert",
    [
        np.array,
        np.ndarray.tolist,
        torch.tensor,
        *(sp.csr_array, sp.csc_matrix, sp.coo_array, sp.lil_array, sp.dok_array, sp.dia_array, sp.bsr_array),
        lambda m: torch.tensor(m).to_sparse(),
        lambda m: torch.tensor(m).to_sparse_csr(),
        lambda m: torch.tensor(m).to_sparse_csc(),
        lambda m: torch.tensor(m).to_sparse_bsr((2, 2)),
        asp.SparseTensor,
    ],
)
def test_every_kind_of_matrix(convert):
    np.testing.assert_array_equal(asp.SparseTensor(convert(DENSE)).to_scipy().toarray(), DENSE)


def test_entries_stay_as_given():
    row, col, values = [1, 0, 1, 0], [2, 2, 2, 0], [5.0, 0.0, 7.0, 1.0]
    given = [
        asp.SparseTensor.from_coo((row, col), values, shape=(2, 3)),
        asp.SparseTensor(sp.coo_array((values, (row, col)), shape=(2, 3))),
        asp.SparseTensor(torch.sparse_coo_tensor([row, col], values, (2, 3))),
    ]
    for A in given:
        assert [a.tolist() for a in (*A.coords, A.values)] == [row, col, values]
        assert [a.tolist() for a in (*A.T.coords, A.T.values)] == [col, row, values]
        assert (A.nnz, A.to_scipy().nnz, A.T.shape) == (4, 4, (3, 2))


def test_it_owns_its_arrays_and_leaves_the_callers_alone():
    matrix = sp.csr_array(([1.0, 2.0, 3.0], [2, 0, 2], [0, 3]), shape=(1, 3))
    A = asp.SparseTensor(matrix)
    assert (matrix.indices.tolist(), matrix.data.tolist()) == ([2, 0, 2], [1, 2, 3])
    matrix.data[:], matrix.indices[:], A.to_scipy().data[:] = 9, 1, 9
    assert A.to_scipy().toarray().tolist() == [[2, 0, 4]]
    for array in (A.values, *A.coords):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0


@pytest.mark.parametrize("kind", [sp.csr_array, sp.csc_array, sp.bsr_array])
@pytest.mark.parametrize(
    ("indices", "indptr"),
    [([0, 3], [0, 1, 2]), ([0, -1], [0, 1, 2]), ([0, 1], [0, 2, 1]), ([0, 1], [0, 1, 5])],
)
def test_broken_compressed_arrays(kind, indices, indptr):
    matrix = kind(np.eye(3, 2) if kind is sp.csc_array else np.eye(2, 3))
    matrix.indices, matrix.indptr = np.array(indices), np.array(indptr)
    with pytest.raises(asp.InputError, match=r"outside|indptr"):
        asp.SparseTensor(matrix)


@pytest.mark.parametrize(
    ("coords", "values", "shape", "cause"),
    [
        (([0], [2**32]), None, (2, 2), "outside"),
        (([0.5], [1]), None, (2, 2), "integers"),
        (([0, 1], [1]), None, (2, 2), "2 row indices but 1"),
        (([0], [1]), [1, 2], (2, 2), "one for each entry"),
        (([0], [1]), ["a"], (2, 2), "numbers"),
        ([[0, 1]] * 3, None, (2, 2), "3 integers"),
        (7, None, (2, 2), "pair"),
        (([0], [1]), None, (2,), "2 integers"),
        (([0], [1]), None, (2**31, 2), "limit"),
    ],
)
def test_bad_coordinates(coords, values, shape, cause):
    with pytest.raises(asp.AutosparseError, match=cause) as caught:
        asp.SparseTensor.from_coo(coords, values, shape=shape)
    assert isinstance(caught.value, ValueError | TypeError)


def test_values_keep_their_gradient():
    values = torch.ones(1, requires_grad=True)
    for matrix in (torch.sparse_coo_tensor([[0], [0]], values), values.reshape(1, 1)):
        assert torch.autograd.grad(asp.SparseTensor(matrix) @ torch.tensor([3.0]), values) == (3,)


@given(matrices())
def test_the_fingerprint_ignores_order_and_values(A):
    row, col = A.coords
    shuffled = asp.SparseTensor.from_coo((row[::-1], col[::-1]), shape=A.shape)
    wider = asp.SparseTensor.from_coo((row, col), shape=(A.shape[0], A.shape[1] + 1))
    assert shuffled.pattern.fingerprint == A.pattern.fingerprint != wider.pattern.fingerprint


def test_a_tensor_that_has_kernels_can_be_pickled():
    A = random_matrix(np.random.default_rng(0), 9, 8, 30).asformat("bsr", block=(2, 3))
    x = np.ones(8, np.float32)
    expected = A @ x
    copy = pickle.loads(pickle.dumps(A))
    assert copy.format == "bsr"
    assert not copy.values.flags.writeable
    np.testing.assert_array_equal(copy @ x, expected)


@pytest.mark.parametrize("convert", [sp.csr_array, sp.csc_array, sp.coo_array, asp.SparseTensor])
def test_with_values_takes_a_sparse_matrix_of_the_same_pattern(convert):
    A = asp.SparseTensor.from_coo(([0, 1, 1, 0], [0, 0, 1, 1]), [4.0, 1.0, 3.0, 2.0], shape=(2, 2))
    assert A.with_values(convert(2 * A.to_scipy())).values.tolist() == [8, 2, 6, 4]
    corner = asp.SparseTensor(np.array([[1.0, 0], [0, 0]]))
    for other in (np.eye(2), [[0, 1.0], [0, 0]]):
        with pytest.raises(asp.InputError, match="same pattern"):
            corner.with_values(convert(np.array(other)))
