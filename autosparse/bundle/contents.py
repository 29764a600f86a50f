"""A bundle's folder: its jobs as JSON, its matrices, and its kernels as .cu files."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from autosparse.backends.cuda.binary import Binary
from autosparse.backends.cuda.plan import SourceSpec
from autosparse.dtypes import Precision, numpy_dtype
from autosparse.errors import DeviceError
from autosparse.hardware.devices import Gpu
from autosparse.knobs import Config
from autosparse.matrix import io
from autosparse.matrix.io.generators import PREFIX
from autosparse.matrix.pattern import Pattern
from autosparse.ops import operator_named
from autosparse.ops.terms import VALUE
from autosparse.schedule.signature import Signature
from autosparse.schedule.workload import Workload

MANIFEST, JOBS, MATRICES, KERNELS = "bundle.json", "jobs", "matrices", "kernels"


@dataclass(frozen=True)
class BundledJob:
    name: str
    matrix: str  # a file in MATRICES, or a generator, whose matrix is made again at the other end
    call: dict[str, Any]
    default: Config
    candidates: list[Config]
    standing: list[Config]  # earlier winners, which only join the run-off
    sources: list[str]  # the digests of all its kernels
    seed: int
    timed: bool  # or else only checked

    @staticmethod
    def call_of(signature: Signature) -> dict[str, Any]:
        op = signature.op
        what = {"op": op.name, "operands": len(op.operands), "params": dict(op.params)}
        return what | {"shapes": dict(signature.shapes), "dtype": signature.dtype.name}

    def workload(self, folder: Path, gpu: Gpu) -> Workload:
        call = self.call
        op = operator_named(call["op"]).bind(call["operands"], **call["params"])
        shapes = {name: tuple(shape) for name, shape in call["shapes"].items()}
        values = shapes.pop(VALUE.name, ())
        signature = Signature.of(op, shapes, values, Precision.of(numpy_dtype(call["dtype"])))
        return Workload.of(signature, _pattern(folder, self.matrix), gpu)

    def to_json(self) -> str:
        return json.dumps(vars(self), default=dict)


def manifest_of(folder: Path) -> dict[str, Any]:
    return json.loads((folder / MANIFEST).read_text())


def jobs_in(folder: Path) -> Iterator[BundledJob]:
    """Yield a bundle's jobs: the checks first, and then the searches matrix by matrix."""
    jobs = [json.loads(path.read_text()) for path in sorted((folder / JOBS).glob("*.json"))]
    for job in sorted(jobs, key=lambda job: (job["timed"], job["matrix"].startswith(PREFIX), job["matrix"])):
        lists = {name: list(map(Config, job[name])) for name in ("candidates", "standing")}
        yield BundledJob(**job | lists | {"default": Config(job["default"])})


def save_pattern(file: Path, pattern: Pattern) -> None:
    """Save a pattern with the steps from each column to the next, which compress better than columns do."""
    arrays = {"lengths": pattern.row_lengths, "steps": np.diff(pattern.indices, prepend=np.int32(0))}
    if pattern.order is not None:
        arrays["order"] = np.diff(pattern.order, prepend=np.int32(0))
    np.savez_compressed(file, shape=pattern.shape, **arrays)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1)
def _pattern(folder: Path, matrix: str) -> Pattern:
    if matrix.startswith(PREFIX):
        return io.read(matrix)[0].pattern
    with np.load(folder / MATRICES / matrix) as arrays:
        indptr = np.concatenate([[0], np.cumsum(arrays["lengths"])])
        pattern = Pattern.from_csr(indptr, np.cumsum(arrays["steps"]), arrays["shape"])
        pattern.order = np.cumsum(arrays["order"], dtype=np.int32) if "order" in arrays else None
    return pattern


def compile_into(built: Path, source: Path, arch: str) -> str | None:
    """Compile one of a bundle's sources into a folder. Return what went wrong, which is kept there too."""
    try:
        (built / source.stem).write_bytes(Binary.compile(source.read_text(), arch).to_bytes())
    except (DeviceError, OSError) as error:
        (built / f"{source.stem}.error").write_text(str(error))
        return str(error)
    return None


@functools.cache
def load_built(built: Path, spec: SourceSpec) -> Binary:
    """Return a kernel that `compile_into` has left in this folder, or raise what went wrong with it."""
    if (file := built / spec.digest).exists():
        return Binary.from_bytes(file.read_bytes())
    if (complaint := file.with_suffix(".error")).exists():
        raise DeviceError(complaint.read_text())
    raise DeviceError(f"no job of the bundle lists kernel {spec.digest}: make the bundle again")
