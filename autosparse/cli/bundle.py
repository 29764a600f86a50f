"""The `--bundle` mode of `autosparse tune`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from autosparse import display

if TYPE_CHECKING:
    from autosparse.batch.tasks import Task


def write_bundle(folder: Path, arch: str, tasks: list[Task], db: str | None, *, json: bool) -> None:
    """Add each task's candidates to the bundle in `folder`, and say how to run it."""
    from autosparse.batch.running import matrix_of, request_for
    from autosparse.batch.task_queue import DeviceSlot
    from autosparse.bundle.writer import CANDIDATES, Bundle
    from autosparse.hardware.devices import Gpu
    from autosparse.records.outputs import check_output

    check_output(folder, db)
    added, gpu = [], Gpu.any_of(arch)
    for task in tasks:
        request = request_for(task, matrix_of(task), DeviceSlot(gpu, task.threads))
        name, count = request.tensor.name, task.trials or CANDIDATES
        bundled = Bundle(folder, arch).add_search(
            name, request.workload, request.pin, count, db=db, **task.search
        )
        added.append({"matrix": name, "op": task.op, "candidates": list(map(dict, bundled.candidates))})
        if not json:
            print(f"{display.printable(name)}: {len(bundled.candidates)} candidates")
    if json:
        display.print_json(added)
    else:
        place = display.printable(str(folder))
        print(f"On the GPU machine run `python {place}`, and then here `autosparse db import results.jsonl`.")
