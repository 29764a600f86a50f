"""A job's tasks, and the matrix files that paths, folders and globs stand for."""

from __future__ import annotations

import glob
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autosparse.dtypes import numpy_dtype
from autosparse.errors import InputError
from autosparse.hardware.threads import thread_limit
from autosparse.matrix import io
from autosparse.matrix.io.files import holds_matrix
from autosparse.matrix.io.generators import PREFIX
from autosparse.measure.limits import Limits, check_search
from autosparse.ops import registry
from autosparse.schedule.pin import Pin
from autosparse.schedule.signature import requested
from autosparse.schedule.words import call_name

EVERY_KIND = "all"  # the target that stands for each kind of device

_TARGET = re.compile(rf"cpu|x86-64-v3|cuda(:[0-9]+)?|{EVERY_KIND}")
_NOTES = re.compile(
    r"\.|(readme|licen[sc]e|manifest|sources|notes|requirements)\.(txt|[ct]sv)$", re.IGNORECASE
)


@dataclass(frozen=True)
class Task:
    """One call to tune on one matrix. Everything but the matrix is checked at once, before any measuring."""

    source: str = ""
    reading: io.Options = field(default_factory=io.Options)
    op: str = "spmm"
    params: Mapping[str, Any] = field(default_factory=dict)
    width: int | None = None
    dtype: str | None = None
    target: str = "cpu"
    threads: int | None = None
    format: str | None = None
    budget: float | None = None
    trials: int | None = None
    space: registry.Space = None
    seed: int = 0
    sampler: str = "model"
    again: bool = False  # whether it is tuned further if the log has its result

    def __post_init__(self) -> None:
        requested(self.op, self.width, self.params)
        Limits(0, self.budget, self.trials)
        Pin.of(self.format)
        thread_limit(self.threads)
        numpy_dtype(self.dtype or "float32")
        check_search(self.sampler, self.seed)
        if not isinstance(self.target, str) or not _TARGET.fullmatch(self.target):
            raise InputError(
                f"unknown target {self.target!r}: choose from cpu, x86-64-v3, cuda, cuda:N and {EVERY_KIND}"
            )

    @property
    def search(self) -> dict[str, Any]:
        return {"space": self.space, "seed": self.seed, "sampler": self.sampler}

    def __str__(self) -> str:
        return f"{self.source}, {call_name(self.op, self.params, self.width or 1, self.dtype or '')}".strip()


def is_collection(source: str) -> bool:
    """Return whether the source is a folder or a glob. An existing file's name is never taken for a glob."""
    path = io.expanded(source)
    return not source.startswith(PREFIX) and (
        path.is_dir() or (glob.escape(source) != source and not path.exists())
    )


def sources_in(source: str) -> Iterator[str]:
    """Yield a source's matrix files, at any depth. A source with none is yielded itself, to fail later."""
    if not source:
        raise InputError("a matrix's path is empty: write . for the current folder")
    found: list[Path] = []
    if is_collection(source):
        path = io.expanded(source)
        for match in [path] if path.is_dir() else map(Path, glob.glob(str(path), recursive=True)):  # noqa: PTH207 (absolute)
            files = _files_under(match) if match.is_dir() else [match]
            found += [file for file in files if file.is_file() and holds_matrix(file)]
    yield from sorted(map(str, set(found))) or [source]


def _files_under(folder: Path) -> list[Path]:
    """Return the paths under a folder, without hidden files and notes such as README.txt."""
    return [path for path in folder.rglob("*") if not any(map(_NOTES.match, path.relative_to(folder).parts))]
