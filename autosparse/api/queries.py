"""Asking the log what tuning has found."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from autosparse.api.tensor import as_tensor
from autosparse.backends import sources
from autosparse.dtypes import Precision, numpy_dtype
from autosparse.errors import InputError
from autosparse.hardware.devices import device_for
from autosparse.hardware.threads import thread_limit
from autosparse.matrix import io
from autosparse.ops.terms import VALUE
from autosparse.records import histories, queries
from autosparse.records.location import Database
from autosparse.records.record import Listing, Measurement, Record, Trial
from autosparse.records.selection import Selection, condition
from autosparse.schedule.pin import Pin
from autosparse.schedule.signature import Signature, requested


def query(A: Any = None, *, db: Database = None, **filters: Any) -> Listing[Record]:
    """Return the best config of each logged workload that matches the filters. See `selection`."""
    return Listing(Record, queries.best_records(db, selection(A, **filters)))


def trials(A: Any = None, *, failed: bool = False, db: Database = None, **filters: Any) -> Listing[Trial]:
    """Return the matching workloads' trials in the order that they were made, or only the `failed` ones."""
    found = queries.all_trials(db, selection(A, **filters))
    return Listing(Trial, (trial for trial in found if not failed or trial.status != "ok"))


def source(record: Measurement, *, db: Database = None) -> str:
    """Return the code of a record's or trial's config: TVMScript for a CPU, and CUDA for a GPU."""
    signature = sources.logged_signature(record.op, record.width, record.params, numpy_dtype(record.dtype))
    device = histories.device_named(db, record.device)
    return sources.readable(signature, (record.rows, record.cols), device, record.threads, record.config)


def selection(
    A: Any = None,
    *,
    op: str | None = None,
    width: int | None = None,
    dtype: DTypeLike | None = None,
    format: str | None = None,
    name: str | None = None,
    device: str | None = None,
    target: str = "cpu",
    threads: int | None = None,
    where: str | Sequence[str] = (),
    **params: Any,
) -> Selection:
    """Turn filters into a `Selection`. A matrix matches on this machine only, unless `device` is given.

    `name` is a glob, `device` a part of a device's name, and `where` bounds features, as in "density<0.01".
    """
    for label, text in {"op": op, "name": name, "device": device}.items():
        if isinstance(text, str) and not text.strip():
            raise InputError(f"the {label} filter is empty: give it a value, or leave it out")
    conditions, pin = list(map(condition, [where] if isinstance(where, str) else where)), Pin.of(format)
    if op:
        width, params = _as_logged(op, width, params)
    here = device is None and (A is not None or target != "cpu")
    key = {
        "op": op,
        "width": width,
        "dtype": None if dtype is None else numpy_dtype(dtype).name,
        "device": device_for(target).name if here else None,
        "threads": None if threads is None else thread_limit(threads),
    }
    if A is not None:
        pattern = io.read(A)[0].pattern if isinstance(A, str | os.PathLike) else as_tensor(A).pattern
        key["fingerprint"] = pattern.fingerprint
        if here:
            key["threads"] = device_for(target).thread_limit(threads)
    return Selection(
        key, pin, params, name or "*", "" if device in (None, "any") else str(device), conditions
    )


def _as_logged(op: str, width: int | None, params: dict[str, Any]) -> tuple[int | None, dict[str, Any]]:
    """Return the width and parameters as `tune` would log them. What was not given matches anything."""
    operator, features = requested(op, width, params)
    if operator.formula.moves_entries or operator.formula.has_second_matrix:
        return None, {}
    heads: Any = features.pop(VALUE.name, ())
    signature = Signature.of(operator, features, heads, Precision.of(np.dtype(np.float32)))
    given = {name: v for name, v in signature.params.items() if name in params or name not in operator.params}
    return (signature.width if operator.operands else None), given
