"""Reading the log as training data for the cost model and the search."""

from __future__ import annotations

import heapq
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from sqlalchemy import Connection, Select, func, inspect, select

from autosparse.errors import InputError
from autosparse.hardware.devices import Cpu, Gpu, host_cpu
from autosparse.knobs import Config
from autosparse.matrix.features import Features
from autosparse.measure.journal import workload_id
from autosparse.records.cases import Case, History, Ratios
from autosparse.records.connection import reading
from autosparse.records.location import Database
from autosparse.records.rows import DAMAGED_ROW_ERRORS, config_of, is_time, is_workload
from autosparse.records.schema import devices, finalists, trials, workloads
from autosparse.schedule.workload import Workload

_MAX_RELATED, _MAX_RELATED_TRIALS = 6, 100  # workloads, and the trials read of each
_CASES = select(*(column for column in workloads.c if column.name not in ("thumbnail", "row_histogram")))


def own_trials(db: Database, workload: Workload, generator: int) -> Ratios:
    """Return the trials that the log already holds for this workload."""
    with reading(db) as connection:
        return _ratios(connection, workload_id(workload), generator) if connection else {}


def related(db: Database, workload: Workload) -> list[History]:
    """Return the most similar other workloads of this operator on this device, with their first trials."""
    case = Case.of(workload)
    others = _CASES.where(workloads.c.op == case.op, workloads.c.device == case.device)
    with reading(db) as connection:
        if connection is None:
            return []
        cases = _cases(connection, others.where(workloads.c.id != workload_id(workload)))
        alike = (pair for pair in cases if pair[1].kind == case.kind)
        nearest = heapq.nsmallest(
            _MAX_RELATED, alike, key=lambda pair: math.dist(pair[1].position, case.position)
        )
        return [_history(connection, *pair, _MAX_RELATED_TRIALS) for pair in nearest]


def all_histories(db: Database) -> dict[str, History]:
    """Return the history of every workload in the log, by workload id."""
    with reading(db) as connection:
        if connection is None:
            return {}
        cases = list(_cases(connection, _CASES.order_by(workloads.c.id)))
        return {id: _history(connection, id, case) for id, case in cases}


def device_named(db: Database, name: str) -> Cpu | Gpu:
    """Rebuild a device from its name in the log."""
    if arch := re.search(r"\((sm_\d+)\)$", name):
        return Gpu(name, arch[1])
    with reading(db) as connection:
        cpus = known_cpus(connection) if connection else {}
        cpus[host_cpu().name] = host_cpu()
    if name not in cpus:
        raise InputError(f"the log does not have the caches of {name}: tune once more on it")
    return cpus[name]


def known_cpus(connection: Connection) -> dict[str, Cpu]:
    """Return the CPUs that the log describes, by name. A log of the first schema has none."""
    rows = connection.execute(select(devices)) if inspect(connection).has_table(devices.name) else ()
    return {row.name: cpu for row in rows if (cpu := Cpu(*row)).is_plausible}


def _cases(connection: Connection, query: Select[Any]) -> Iterator[tuple[str, Case]]:
    """Yield each workload's id and case, and skip those that are empty or damaged."""
    cpus = known_cpus(connection)
    for row in filter(is_workload, connection.execute(query).all()):
        with suppress(*DAMAGED_ROW_ERRORS):
            key = row.op, row.params, row.width, row.dtype, row.device, row.threads
            case = Case(*key, cpus.get(row.device), Features(**row.features))
            if case.features.nnz and row.width != 0 and case.features.is_plausible and case.position:
                yield row.id, case


def _history(connection: Connection, id: str, case: Case, limit: int | None = None) -> History:
    """Return what the latest code generator that met the workload measured. Others' times do not compare."""
    generator = connection.scalar(select(func.max(trials.c.generator)).filter_by(workload_id=id)) or 0
    runoffs: dict[str, dict[Config, float]] = defaultdict(dict)
    query = select(finalists).filter_by(workload_id=id, generator=generator)
    for row in connection.execute(query.order_by(finalists.c.created, finalists.c.place)):
        if (config := config_of(row)) and is_time(row.seconds):
            runoffs[row.runoff_id][config] = row.seconds
    return History(case, _ratios(connection, id, generator, limit), list(runoffs.values()))


def _ratios(connection: Connection, id: str, generator: int, limit: int | None = None) -> Ratios:
    query = select(trials.c.config, trials.c.ratio).where(
        trials.c.workload_id == id, trials.c.generator == generator
    )
    rows = connection.execute(query.order_by(trials.c.created).limit(limit))
    return {config: row.ratio if is_time(row.ratio) else None for row in rows if (config := config_of(row))}
