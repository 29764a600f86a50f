"""A layout, read back by a plain Python walk, is the matrix that was packed."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import matrices, random_choices, workload_of

from autosparse.backends.configs import complete
from autosparse.backends.cpu import layout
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


def test_a_long_row_is_cut_into_spare_rows():
    pieces, owners = cut_long_rows(
        Segments(np.arange(3), np.array([0, 2, 12]), np.array([2, 10, 0])), longest=4
    )
    assert (pieces.row.tolist(), pieces.start.tolist()) == ([0, 1, 3, 4, 2], [0, 2, 6, 10, 12])
    assert (pieces.length.tolist(), owners.tolist()) == ([2, 4, 4, 2, 0], [1, 1])
