"""The functions that users call."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from autosparse import dispatch, io
from autosparse.codegen.cpu import load_pool
from autosparse.errors import InputError
from autosparse.records.location import Database
from autosparse.runtime.kernel import Kernel
from autosparse.schedule.pin import Pin
from autosparse.search.launch import start_worker
from autosparse.search.limits import Limits
from autosparse.tensor import SparseTensor
from autosparse.workload import Workload

if TYPE_CHECKING:
    from autosparse.records.record import Record


def load(source: str | os.PathLike[str]) -> SparseTensor:
    """Read a Matrix Market or SciPy .npz file, or generate a matrix.

    >>> load("gen:stencil:side=4")
    <SparseTensor 16x16, 64 float32 entries>
    """
    (pattern, values), name = io.read(source)
    return SparseTensor.from_pattern(pattern, values, name)


def tune(
    op: str,
    A: Any,
    *,
    width: int | None = None,
    budget: float | None = None,
    trials: int | None = None,
    space: str | os.PathLike[str] | None = None,
    seed: int = 0,
    target: str = "cpu",
    threads: int | None = None,
    dtype: DTypeLike | None = None,
    format: str | None = None,
    db: Database = None,
    **params: Any,
) -> Kernel:
    """Measure candidates on this machine, log them, and return the best kernel.

    It stops after `budget` seconds or `trials` new measurements, whichever comes first, and after
    20 seconds if neither is given. Run again, it goes on from what the log holds.
    """
    limits = Limits(time.monotonic(), budget, trials)
    job = Job.of(
        op, A, width=width, target=target, threads=threads, dtype=dtype, format=format, params=params
    )
    with start_worker() as worker:
        from autosparse.search.tuner import Tuner

        tuner = Tuner(job.workload, job.pin, name=job.tensor.name, db=db, space=space, seed=seed)
        load_pool()  # imports the compiler while the worker starts, and within the budget
        outcome = tuner.run(worker, limits, builds_after=1)
    recipe = dispatch.Recipe.of(job.workload, outcome.record.config, "measured")
    if (target, threads, format) == ("cpu", None, None):
        job.tensor.keep(recipe)
    return recipe.kernel(job.tensor.sorted_values)


def compile(
    op: str,
    A: Any,
    *,
    width: int | None = None,
    config: Mapping[str, Any] | str | None = None,
    target: str = "cpu",
    threads: int | None = None,
    dtype: DTypeLike | None = None,
    format: str | None = None,
    db: Database = None,
    **params: Any,
) -> Kernel:
    """The logged best kernel, or else the default one. Never measures.

    `config` asks for a given `Config`, or with "default" for the plain CSR kernel.
    """
    job = Job.of(
        op, A, width=width, target=target, threads=threads, dtype=dtype, format=format, params=params
    )
    if config is None:
        recipe = dispatch.choose(job.workload, job.pin, db)
    else:
        recipe = dispatch.from_config(job.workload, job.pin, config)
    return recipe.kernel(job.tensor.sorted_values)


def best(
    op: str,
    A: Any,
    *,
    width: int | None = None,
    target: str = "cpu",
    threads: int | None = None,
    dtype: DTypeLike | None = None,
    format: str | None = None,
    db: Database = None,
    **params: Any,
) -> Record | None:
    """What the log holds as best for this pattern on this machine, if anything."""
    from autosparse.records.queries import best_record

    job = Job.of(
        op, A, width=width, target=target, threads=threads, dtype=dtype, format=format, params=params
    )
    return best_record(db, job.workload, job.pin)


def spmv(A: Any, x: Any, *, out: Any = None) -> Any:
    """`A @ x` for a dense vector. The kernel is chosen as by `compile`, and kept on A."""
    return as_tensor(A).apply("spmv", x, 1, out)


def spmm(A: Any, X: Any, *, out: Any = None) -> Any:
    """`A @ X` for a dense matrix. The kernel is chosen as by `compile`, and kept on A."""
    return as_tensor(A).apply("spmm", X, 2, out)


def as_tensor(A: Any) -> SparseTensor:
    """Another library's matrix is converted at every call, since its owner may have changed it."""
    return A if isinstance(A, SparseTensor) else SparseTensor(A)


@dataclass(frozen=True)
class Job:
    """The arguments that `tune`, `compile` and `best` share, checked."""

    tensor: SparseTensor
    workload: Workload
    pin: Pin

    @classmethod
    def of(
        cls,
        op: str,
        A: Any,
        *,
        dtype: DTypeLike | None,
        format: str | None,
        params: Mapping[str, Any],
        **where: Any,
    ) -> Job:
        tensor = as_tensor(A)
        if dtype is None or tensor.dtype.kind == "c":
            dtype = tensor.result_dtype(np.dtype(np.float32))
        workload = Workload.of(op, tensor.pattern, dtype=dtype, **where)
        if params:
            raise InputError(f"{op} has no parameter {next(iter(params))!r}")
        return cls(tensor, workload, tensor.pin if format in (None, tensor.pin.name) else Pin.of(format))
