"""`autosparse tune --bundle`"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from autosparse.cli import output


def write_bundle(
    folder: Path,
    arch: str,
    matrices: list[str],
    job_for: Callable[[str], tuple[Any, ...]],
    trials: int | None,
    *,
    json: bool,
    **search: Any,
) -> None:
    from autosparse.io import require_readable
    from autosparse.search.bundling import CANDIDATES, Bundle

    for matrix in matrices:
        require_readable(matrix)
    added = []
    for matrix in matrices:
        name, workload, pin = job_for(matrix)
        job = Bundle(folder, arch).add_search(name, workload, pin, trials or CANDIDATES, **search)
        added.append({"matrix": name, "op": workload.op.name, "candidates": list(map(dict, job.candidates))})
        if not json:
            print(f"{output.printable(name)}: {len(job.candidates)} candidates")
    if json:
        output.print_json(added)
    else:
        place = output.printable(str(folder))
        print(f"On the GPU machine run `python {place}`, and then here `autosparse db import results.jsonl`.")
