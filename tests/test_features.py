import functools
from dataclasses import replace

import numpy as np
import pytest
import scipy.stats
from hypothesis import assume, given
from support import matrices

import autosparse as asp
from autosparse.formats.orders import REORDERINGS
from autosparse.matrix.features import row_histogram, thumbnail
from autosparse.matrix.neighbourhoods import CAPACITY


@given(matrices())
def test_against_the_definitions(A):
    assume(A.nnz)
    f, (row, col) = A.features, A.coords
    lengths = np.bincount(row, minlength=A.shape[0])
    assert (f.row_max, f.empty_rows, f.bandwidth) == (
        lengths.max(),
        (lengths == 0).sum(),
        abs(row - col).max(),
    )
    assert (f.density, f.row_mean, f.row_variance) == pytest.approx(
        (A.nnz / np.prod(A.shape), lengths.mean(), lengths.var())
    )
    assert f.row_skew == pytest.approx(scipy.stats.skew(lengths) if lengths.var() else 0, abs=1e-9)
    assert f.ell_padding == pytest.approx(len(lengths) * lengths.max() / A.nnz)
    assert f.block_fill["3x2"] == pytest.approx(6 * len(set(zip(row // 3, col // 2, strict=True))) / A.nnz)
    assert f.locality == pytest.approx(1 - len(set(zip(row, col // 16, strict=True))) / A.nnz)
    for order, padding in ((lengths, f.slice_padding), (sorted(lengths, reverse=True), f.sorted_padding)):
        assert padding["4"] == pytest.approx(
            sum(4 * max(order[i : i + 4]) for i in range(0, len(order), 4)) / A.nnz
        )


@given(matrices())
def test_the_pictures_count_everything(A):
    assert np.isfinite([A.features.density, A.features.row_skew, A.features.locality]).all()
    assert sum(row_histogram(A.pattern)) == A.shape[0]
    cells = np.zeros((min(8, A.shape[0]), min(8, A.shape[1])), int)
    np.add.at(
        cells,
        tuple(c * n // max(size, 1) for c, n, size in zip(A.coords, cells.shape, A.shape, strict=True)),
        1,
    )
    assert thumbnail(A.pattern, 8, 8) == cells.tolist()


@pytest.mark.parametrize("name", ["gen:rmat:scale=14", "gen:fem:side=12", "gen:pruned"])
def test_sampled_fill_is_near_the_exact_one(name):
    A = asp.load(name)
    exact = A.to_scipy().tobsr((4, 4)).data.size / A.nnz
    assert A.features.block_fill["4x4"] == pytest.approx(exact, rel=0.1)


def test_structure_shows():
    assert asp.load("gen:fem").features.block_fill["3x3"] == pytest.approx(1)
    assert asp.load("gen:stencil").features.diagonal_share > 0.99
    assert asp.load("gen:rmat").features.diagonal_share < 0.01


@pytest.mark.parametrize(
    "name", ["gen:social:nodes=3000", "gen:stencil:side=100", "gen:program", "gen:words:rows=6000"]
)
@pytest.mark.parametrize("capacity", [16, 1024, 16384])
def test_misses_are_near_those_of_a_real_cache(name, capacity):
    A, read = asp.load(name), functools.lru_cache(capacity)(int)
    for _ in range(2):
        before = read.cache_info().misses
        list(map(read, A.pattern.indices.tolist()))
    missed = (read.cache_info().misses - before) / A.nnz
    assert A.features.miss_share(capacity) == pytest.approx(missed, abs=0.06)


@pytest.mark.parametrize("name", ["gen:fem", "gen:pruned:cols=8000", "gen:rmat:scale=9"])
def test_misses_that_were_not_logged_are_guessed(name):
    f = asp.load(name).features
    assert replace(f, misses={}).miss_share(1024) == pytest.approx(f.miss_share(1024), abs=0.15)


@given(matrices())
def test_a_larger_cache_misses_less(A):
    shares = [A.features.miss_share(capacity) for capacity in (0, 3, 9, 40, 4 * A.shape[1] + 40)]
    assert [1, *shares] == sorted([1, *shares], reverse=True)
    assert shares[-1] == 0


@pytest.mark.parametrize(
    ("name", "gains"),
    [
        ("gen:mesh:nodes=20000,block=1,shuffle=1", True),
        ("gen:roads:shuffle=1", True),
        ("gen:clusters:inside=0.95", True),
        ("gen:mesh:nodes=20000,block=1", False),
        ("gen:clusters:inside=0", False),
        ("gen:rmat", False),
    ],
)
def test_neighbourhoods_tell_whether_reordering_saves_misses(name, gains):
    A = asp.load(name)
    before = A.features.miss_share(CAPACITY)
    reordered = (asp.SparseTensor(A.to_scipy()[order(A.pattern)]) for order in REORDERINGS.values())
    after = min(B.features.miss_share(CAPACITY) for B in reordered)
    assert (before - after > 0.2) == (before - A.features.neighbourhood_misses > 0.2) == gains


def test_neighbourhoods_of_odd_graphs():
    size = 2 * CAPACITY
    star = asp.SparseTensor.from_coo(([0] * size, range(size)), shape=(size, size))
    loops = asp.SparseTensor.from_coo((range(size), range(size)), shape=(size, size))
    one_column = asp.SparseTensor.from_coo(([3] * 10**5, [5] * 10**5), shape=(size, size))
    assert [A.features.neighbourhood_misses for A in (star, loops, one_column)] == [1, 1, 0]
    assert asp.load("gen:program").features.neighbourhood_misses is None
