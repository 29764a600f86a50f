"""Time every config of two small spaces, for the tests of the search to replay.

python experiments/record.py tests/recorded
"""

import itertools
import json
import sys
import tempfile
from pathlib import Path

from heldout import Timings
from reference import Job, request_for

from autosparse.backends.space import Space
from autosparse.search.runner import LocalRunner

SPMV = {"block_rows": [2, 4, 8], "block_cols": [1, 4], "slice_height": [4, 8, 16], "vector_bits": [128, 512]}
SPMV |= {"unroll": [1, 2, 4], "order": ["natural", "length"], "threads": [1, 2]}
SPMM = {"block_rows": [2, 4], "block_cols": [1], "group_rows": [2, 4], "tile": [32, 64, 128]}
SPMM |= {"tile_tasks": [False, True], "panel_kib": [0, 24, 256], "pack": [False, True], "threads": [1, 2]}
CASES = {  # no matrix here is in the reference log
    "spmv": (
        "gen:social:nodes=30000,degree=9,seed=7",
        None,
        {"formats": ["csr", "sell", "bsr"], "knobs": SPMV},
    ),
    "spmm": (
        "gen:layer:rows=512,cols=2048,sparsity=0.8,seed=7",
        128,
        {"formats": ["csr", "grouped", "bsr"], "knobs": SPMM},
    ),
}


def main():
    (folder := Path(sys.argv[1])).mkdir(exist_ok=True)
    with LocalRunner() as worker, tempfile.TemporaryDirectory() as scratch:
        for op, (matrix, width, table) in CASES.items():
            job = request_for(Job(matrix, "own", op, {"width": width}))
            space, timings = (
                Space(job.workload, job.pin, table),
                Timings(worker, job.workload, Path(scratch, op)),
            )
            points = (
                dict(zip(space.values, values, strict=True))
                for values in itertools.product(*space.values.values())
            )
            configs = list(filter(space.is_promising, dict.fromkeys(map(space.config_at, points))))
            ratios = timings.again(configs, len(configs) / 25)
            lines = [{"matrix": matrix, "width": width, "cpu": job.workload.cpu.facts, "space": table}]
            lines += [[dict(config), round(ratio, 3)] for config, ratio in ratios.items()]
            (folder / f"{op}.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))


if __name__ == "__main__":
    main()
