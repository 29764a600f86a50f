"""Reading job files, which list matrices, operators, widths, dtypes and targets to combine, in TOML."""

from __future__ import annotations

import itertools
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from autosparse.batch.tasks import Task, sources_in
from autosparse.errors import InputError
from autosparse.matrix import io
from autosparse.matrix.io.generators import PREFIX
from autosparse.ops import operator_named

_AXES = {"ops": "op", "widths": "width", "dtypes": "dtype", "targets": "target"}
_KEYS = ("matrices", *_AXES, "threads", "format", "budget", "trials", "space", "seed", "sampler")


def read_job(path: Path, overrides: Mapping[str, Any]) -> list[Task]:
    """Return a job file's tasks, with `overrides` set on each. A `[[job]]` inherits the top-level keys."""
    try:
        top = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        tables = _listed("job", top.pop("job", {}))
        return [task for table in tables for task in _tasks(top | table, path.parent, overrides)]
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except (ValueError, TypeError) as error:
        raise InputError(f"{path}: {error}") from None


def _tasks(table: dict[str, Any], folder: Path, overrides: Mapping[str, Any]) -> Iterator[Task]:
    """Yield a task for every combination of one job's matrices and axes."""
    if unknown := [key for key in table if key not in _KEYS]:
        raise InputError(f"unknown key {unknown[0]!r}: a job has {', '.join(_KEYS)}")
    matrices = _listed("matrices", table.pop("matrices", []))
    axes = {field: _listed(key, table.pop(key)) for key, field in _AXES.items() if key in table}
    if isinstance(table.get("space"), str):
        table["space"] = _relative_to(folder, table["space"])
    for source, reading in (pair for matrix in matrices for pair in _matrices(matrix, folder)):
        for values in itertools.product(*axes.values()):
            fields = {
                **table,
                "reading": reading,
                **_with_params(dict(zip(axes, values, strict=True))),
                **overrides,
            }
            operands = operator_named(fields.get("op", Task.op)).operands
            if fields.get("width") == "any" or all(o.scalar or o.index == "cell" for o in operands):
                fields["width"] = None
            yield Task(source, **fields)


def _with_params(fields: dict[str, Any]) -> dict[str, Any]:
    """Split an operator that is given as a table into its name and its parameters."""
    if not isinstance(params := fields.get("op"), dict):
        return fields
    return fields | {"op": params.get("op"), "params": {k: v for k, v in params.items() if k != "op"}}


def _matrices(matrix: Any, folder: Path) -> Iterator[tuple[str, io.Options]]:
    options = dict(matrix) if isinstance(matrix, dict) else {"path": matrix}
    if not isinstance(path := options.pop("path", None), str) or options.keys() - vars(io.Options()).keys():
        raise InputError(
            f"a matrix must be a path, or a table of path, {', '.join(vars(io.Options()))}; got {matrix!r}"
        )
    for source in sources_in(path if not path or path.startswith(PREFIX) else _relative_to(folder, path)):
        yield source, io.Options(**options)


def _relative_to(folder: Path, path: str) -> str:
    return str(folder / io.expanded(path))


def _listed(key: str, value: Any) -> list[Any]:
    if value == []:
        raise InputError(f"{key} must list at least one")
    return value if isinstance(value, list) else [value]
