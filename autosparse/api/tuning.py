"""Loading matrices, and getting kernels for them."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from autosparse.api.kernel import Kernel
from autosparse.api.request import KernelRequest
from autosparse.api.tensor import SparseTensor
from autosparse.dispatch import choice
from autosparse.matrix import io
from autosparse.measure.limits import Limits
from autosparse.ops import registry
from autosparse.records.location import Database

if TYPE_CHECKING:
    from autosparse.records.record import Record

Width = int | tuple[int | None, ...] | None  # the operands' feature axes, where None is any size


def load(
    source: str | os.PathLike[str],
    *,
    key: str | None = None,
    columns: Sequence[str | int] | None = None,
    renumber: bool = False,
    header: bool | None = None,
    dense: bool = False,
    bipartite: bool = False,
) -> SparseTensor:
    """Read a matrix file of any kind in docs/files.md, or generate a matrix.

    `key` names one of a file's several matrices. `columns` are an edge list's source, target and perhaps
    weight, by header or from 1. With `renumber` its ids are names, which are numbered in sorted order.
    `header` says whether a table's first row is to be skipped, and `dense` that the table is a matrix.
    With `bipartite`, an edge list's rows and columns have their own ids, as users and items do.

    A file that lists every entry by its coordinates keeps that order. Any other is loaded in row order.

    >>> load("gen:stencil:side=4")
    <SparseTensor 'gen:stencil:side=4' 16x16, 64 float32 entries>
    """
    (pattern, values), name = io.read(source, io.Options(key, columns, renumber, header, dense, bipartite))
    return SparseTensor.from_pattern(pattern, values, name)


def tune(
    op: str,
    A: Any,
    *,
    width: Width = None,
    budget: float | None = None,
    trials: int | None = None,
    space: registry.Space = None,
    seed: int = 0,
    sampler: str = "model",
    target: str = "cpu",
    threads: int | None = None,
    dtype: DTypeLike | None = None,
    format: str | None = None,
    db: Database = None,
    **params: Any,
) -> Kernel:
    """Measure candidates on this machine, log them, and return the best kernel.

    It stops after `budget` seconds or `trials` new measurements, whichever comes first. Without `trials`
    it also stops when no gain is likely, and the budget is 20 seconds unless given. Run again, it goes
    on from what the log holds.
    """
    limits = Limits(time.monotonic(), budget, trials)
    request = KernelRequest.of(
        op, A, width=width, target=target, threads=threads, dtype=dtype, format=format, params=params
    )
    from autosparse.search.runner import LocalRunner

    with LocalRunner() as worker:
        from autosparse.search.tuner import Tuner

        tuner = Tuner(
            request.workload,
            request.pin,
            name=request.tensor.name,
            db=db,
            space=space,
            seed=seed,
            sampler=sampler,
        )
        outcome = tuner.run(worker, limits, builds_after=1)
    kernel = request.kernel(outcome.record.config, "measured")
    if threads is None and format is None:
        kernel.serve_functions()
    return kernel


def compile(
    op: str,
    A: Any,
    *,
    width: Width = None,
    config: Mapping[str, Any] | str | None = None,
    expected_calls: float | None = None,
    target: str = "cpu",
    threads: int | None = None,
    dtype: DTypeLike | None = None,
    format: str | None = None,
    db: Database = None,
    **params: Any,
) -> Kernel:
    """Return the logged best kernel, or else the one that the cost model predicts. It never measures.

    A prediction takes only such packing as `expected_calls` repay, and by default the fastest call.
    `config` asks for a given `Config`, or with "default" for the plain CSR kernel.
    """
    request = KernelRequest.of(
        op, A, width=width, target=target, threads=threads, dtype=dtype, format=format, params=params
    )
    calls = math.inf if expected_calls is None else choice.checked_calls(expected_calls)
    if config is None:
        return request.chosen_kernel(calls, db)
    return request.kernel(choice.from_config(request.workload, request.pin, config), "default")


def best(
    op: str,
    A: Any,
    *,
    width: Width = None,
    target: str = "cpu",
    threads: int | None = None,
    dtype: DTypeLike | None = None,
    format: str | None = None,
    db: Database = None,
    **params: Any,
) -> Record | None:
    """Return the log's best record for this pattern on this machine, or None."""
    from autosparse.records.queries import best_record

    request = KernelRequest.of(
        op, A, width=width, target=target, threads=threads, dtype=dtype, format=format, params=params
    )
    return best_record(db, request.workload, request.pin)
