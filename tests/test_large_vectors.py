"""The SpMV schedules that apply only beyond the caches, tried on a processor whose caches are tiny."""

from dataclasses import replace

import numpy as np
import pytest
from support import assert_product, generator_for, random_matrix, workload_of

import autosparse as asp
from autosparse.backends.cpu.backend import BACKEND
from autosparse.backends.defaults import with_defaults


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("format", "order"), [("dia", "natural"), ("sell", "natural"), ("sell", "length"), ("window", "natural")]
)
def test_vectors_are_prefetched_and_streamed(format, order, dtype):
    rng = generator_for(format, order, dtype)
    config = {"format": format, "slice_height": 16, "order": order, "prefetch_matrix": True, "threads": 2}
    stencil = asp.load("gen:stencil:side=71")
    for A in (stencil.with_values(rng.random(stencil.nnz, dtype)), random_matrix(rng, 5003, 90, 9000, dtype)):
        workload = workload_of(A, threads=2)
        workload = replace(workload, device=replace(workload.cpu, l2=1, l3=16))
        kernel = BACKEND.build(workload, with_defaults(config, workload))
        assert kernel.plan.spec.prefetch_vectors and kernel.plan.spec.stream == (order == "natural")
        program, x = (
            BACKEND.bind(kernel, A.stored).program(workload.operand_shapes),
            rng.random(A.shape[1], dtype),
        )
        for misalignment in (0, 1):
            y = np.full(A.shape[0] + 1, np.nan, dtype)[misalignment:][: A.shape[0]]
            program([x], y)
            assert_product(y, A, x)
