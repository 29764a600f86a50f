"""A layout, read back by a plain Python walk, is the matrix that was packed."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_product, matrices, random_choices, random_matrix, workload_of

import autosparse as asp
from autosparse.backends.configs import complete
from autosparse.backends.cpu import layout
from autosparse.backends.cpu.packing import has_passes
from autosparse.backends.cpu.passes import optional_passes
from autosparse.backends.cpu.plan import CpuPlan
from autosparse.formats import FORMATS
from autosparse.formats.base import fill_slots
from autosparse.formats.chunks import Segments, cut_long_rows


def unpack(packed, values, how, shape):
    dense = np.zeros(shape)
    steps, height = how.format.steps, how.format.height
    real_row = np.concatenate([np.arange(shape[0]), packed.spare_rows])
    for units, first_row, first_column, *bases in packed.sections.reshape(-1, 3 + 3 * len(steps)):
        for unit, (step, (pointer, index, value)) in np.broadcast(
            np.arange(units)[:, None],
            np.fromiter(zip(steps, np.reshape(bases, (-1, 3)), strict=True), object),
        ):
            for n in range(packed.pointers[pointer + unit], packed.pointers[pointer + unit + 1]):
                for lane, (row, column) in enumerate(zip(step.rows, step.columns, strict=True)):
                    at = first_row + unit * height + row
                    at = real_row[packed.rows[at]] if how.maps_rows else min(at, shape[0] - 1)
                    j = (
                        first_column
                        + int(packed.indices[index + n * step.indices + column.index])
                        + column.offset
                    )
                    if column.stored_offset is not None:
                        j += int(packed.offsets[value + n * step.values + column.stored_offset])
                    assert 0 <= j < shape[1], "a read outside the dense operand"
                    dense[at, j] += values[value + n * step.values + lane]
    return dense


@pytest.mark.parametrize("format", FORMATS)
@given(A=matrices(), seed=st.integers(0, 2**16))
def test_round_trip(format, A, seed):
    workload = workload_of(A, 32, threads=5)
    how = CpuPlan.of(
        workload, complete(random_choices(np.random.default_rng(seed), format), workload)
    ).layout_options
    with mock.patch.object(layout, "_SORT_WINDOW", 5):
        packed = layout.pack_pattern(A.pattern, how)
    values = fill_slots(packed.entries, A.values, np.dtype("float64"))
    np.testing.assert_allclose(unpack(packed, values, how, A.shape), A.astype("float64").to_scipy().toarray())
    assert how.format.pads or len(values) <= A.nnz


@pytest.mark.parametrize("format", [name for name, cls in FORMATS.items() if has_passes(cls.usual())])
@given(A=matrices(), seed=st.integers(0, 2**16), is_symmetric=st.booleans())
def test_the_passes_pack_as_numpy_does(format, A, seed, is_symmetric):
    if is_symmetric:
        (row, col), side = A.coords, max(A.shape)
        A = asp.SparseTensor.from_coo((np.append(row, col), np.append(col, row)), shape=(side, side))
    workload = workload_of(A, None if is_symmetric else 32, threads=3)
    choices = random_choices(np.random.default_rng(seed), format) | {"index_bits": 16}
    how = CpuPlan.of(workload, complete(choices, workload)).layout_options
    if A.nnz and not how.keeps_places:
        ours, numpys = (layout._pack(A.pattern, how, passes) for passes in (optional_passes(3), None))
        assert list(steps_of(ours, how)) == list(steps_of(numpys, how))
        assert (ours.chunks.tolist(), ours.rows.tolist()) == (numpys.chunks.tolist(), numpys.rows.tolist())


@given(A=matrices(), height=st.integers(1, 4), window=st.integers(1, 20))
def test_aligned_windows_by_the_passes(A, height, window):
    workload = workload_of(A, threads=2)
    config = complete(
        {"format": "window", "slice_height": height, "window": window, "index_bits": 16}, workload
    )
    how = CpuPlan.of(workload, config).layout_options
    ours, numpys = (layout.pack_pattern(A.pattern, how, passes) for passes in (optional_passes(2), None))
    assert list(steps_of(ours, how)) == list(steps_of(numpys, how))


def steps_of(packed, how):
    """Each section's place, and the contents of each of its streams."""
    steps = how.format.steps
    for count, first_row, first_column, *bases in packed.sections.reshape(-1, 3 + 3 * len(steps)).tolist():
        yield count, first_row, first_column
        for step, (pointer, index, slot) in zip(steps, np.reshape(bases, (-1, 3)), strict=True):
            pointers = packed.pointers[pointer : pointer + count + 1]
            (first, last), slots = pointers[[0, -1]], slice(*(slot + pointers[[0, -1]] * step.values))
            yield (pointers - first).tolist(), packed.entries[slots].tolist(), packed.offsets[slots].tolist()
            yield packed.indices[index + first * step.indices : index + last * step.indices].tolist()


def test_a_window_is_no_wider_than_a_panel():
    rng = np.random.default_rng(0)
    A, X = random_matrix(rng, 40, 100, 600), rng.random((100, 256), np.float32)
    config = {"format": "window", "window": 32, "panel_kib": 1, "index_bits": 16}
    assert_product(asp.compile("spmm", A, width=256, config=config)(X), A, X)


def test_a_long_row_is_cut_into_spare_rows():
    pieces, owners = cut_long_rows(
        Segments(np.arange(3), np.array([0, 2, 12]), np.array([2, 10, 0])), longest=4
    )
    assert (pieces.row.tolist(), pieces.start.tolist()) == ([0, 1, 3, 4, 2], [0, 2, 6, 10, 12])
    assert (pieces.length.tolist(), owners.tolist()) == ([2, 4, 4, 2, 0], [1, 1])
