"""Writing a bundle: the candidates that a search would try next, for a GPU on another machine."""

from __future__ import annotations

import hashlib
import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from autosparse.backends.codegen import GENERATOR_VERSION
from autosparse.backends.codegen.cache import source_digest
from autosparse.backends.cpu.modules import load_pass
from autosparse.backends.cpu.passes import Passes
from autosparse.backends.cuda.modules import source_of
from autosparse.backends.cuda.plan import CudaPlan, PassSpec, SourceSpec
from autosparse.backends.defaults import default_config
from autosparse.bundle.contents import JOBS, KERNELS, MANIFEST, MATRICES, BundledJob, save_pattern
from autosparse.errors import InputError
from autosparse.hardware.devices import host_cpu
from autosparse.knobs import Config
from autosparse.matrix.io.generators import PREFIX
from autosparse.measure.journal import workload_id
from autosparse.ops.structural import Kinds, Structural
from autosparse.records import queries
from autosparse.records.location import Database
from autosparse.runtime.files import replacing
from autosparse.schedule.pin import Pin
from autosparse.schedule.workload import Workload
from autosparse.search.study import Study, standing_winners

CANDIDATES = 24  # for each job, unless the user says otherwise

_MAIN = """from pathlib import Path

from autosparse.bundle.command import main

main(Path(__file__).parent)
"""


class Bundle:
    """A new folder, or a bundle to add to. Its runner is the lower layers of a copy of this package."""

    def __init__(self, folder: Path, arch: str) -> None:
        self.folder = folder
        manifest = {"arch": arch, "generator": GENERATOR_VERSION, "source": source_digest()}
        try:
            if (folder / MANIFEST).exists():
                if (folder / MANIFEST).read_text() != json.dumps(manifest):
                    raise InputError(f"{folder} is a bundle for another arch or version: give a new folder")
                return
            if folder.exists() and any(folder.iterdir()):
                raise InputError(f"{folder} holds other files: give a new or empty folder for the bundle")
            package = Path(__file__).parents[1]
            shutil.copytree(package, folder / package.name, ignore=shutil.ignore_patterns("__pycache__"))
            for name in (JOBS, MATRICES, KERNELS):
                (folder / name).mkdir()
            (folder / "__main__.py").write_text(_MAIN)
            (folder / MANIFEST).write_text(json.dumps(manifest))
        except OSError as error:
            raise InputError(f"{folder}: {error.strerror}") from None

    def add_search(
        self,
        name: str,
        workload: Workload,
        pin: Pin,
        count: int = CANDIDATES,
        *,
        db: Database = None,
        seed: int = 0,
        **search: Any,
    ) -> BundledJob:
        """Add new candidates, chosen by what the log holds from the latest GPU of this architecture."""
        known = queries.latest_device(db, f"({workload.gpu.arch})") or workload.gpu.name
        remote = replace(workload, device=replace(workload.gpu, name=known))
        study, default = Study.resumed(remote, pin, db, seed=seed, **search), default_config(workload)
        if default not in study.ratios:
            study.tell(default, 1.0)  # the runner always measures it
        return self._add(name, workload, study.ask_for(count), standing_winners(db, remote, pin), seed, True)

    def add_checks(self, name: str, workload: Workload, configs: Sequence[Config]) -> BundledJob:
        return self._add(name, workload, list(configs), [], 0, False)

    def add_source(self, spec: SourceSpec) -> None:
        if not (file := self.folder / KERNELS / f"{spec.digest}.cu").exists():
            _write(file, source_of(spec))

    def _add(
        self,
        name: str,
        workload: Workload,
        candidates: list[Config],
        standing: list[Config],
        seed: int,
        timed: bool,
    ) -> BundledJob:
        default = default_config(workload)
        sources = {spec.digest: spec for spec in sources_for(workload, [default, *candidates, *standing])}
        for spec in sources.values():
            self.add_source(spec)
        matrix = name if name.startswith(PREFIX) else self._saved(workload)
        call = BundledJob.call_of(workload.signature)
        job = BundledJob(name, matrix, call, default, candidates, standing, list(sources), seed, timed)
        kind = "search" if timed else f"check-{hashlib.sha256(job.to_json().encode()).hexdigest()[:8]}"
        _write(self.folder / JOBS / f"{workload.op.name}-{workload_id(workload)}-{kind}.json", job.to_json())
        return job

    def _saved(self, workload: Workload) -> str:
        """Save the pattern, once for each order of its entries, and return the file's name."""
        pattern = workload.pattern
        order = "" if pattern.order is None else f"-{hashlib.sha256(pattern.order.data).hexdigest()[:8]}"
        if not (file := self.folder / MATRICES / f"{pattern.fingerprint}{order}.npz").exists():
            with replacing(file) as new:
                save_pattern(new, pattern)
        return file.name


def _write(file: Path, text: str) -> None:
    """Write a file whole or not at all, since one that is there is not written again."""
    with replacing(file) as new:
        new.write_text(text)


def sources_for(workload: Workload, configs: Sequence[Config]) -> Sequence[SourceSpec]:
    if not all(workload.signature.result_features):
        return []
    if not workload.op.formula.moves_entries:
        return [CudaPlan.of(workload, config).spec for config in configs]
    passes: list[SourceSpec] = []

    def noting(function: Callable[..., Any], kinds: Kinds) -> Any:
        passes.append(PassSpec(function, kinds, workload.gpu.arch))
        return load_pass(host_cpu(), function, kinds)

    values = np.ones(workload.pattern.nnz, workload.dtype)
    cast(Structural, workload.op.formula).sample(workload.pattern).run(
        Passes(noting, 1, 1), workload.pattern, values
    )
    return passes
