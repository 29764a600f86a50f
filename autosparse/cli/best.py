"""`autosparse best`"""

import sys
from itertools import groupby
from typing import Annotated, Any

from typer import Argument, Option

from autosparse.cli import options, output


def best(
    matrix: Annotated[str | None, Argument(help=options.MATRIX_HELP)] = None,
    op: Annotated[str | None, Option(help=options.OP_HELP)] = None,
    width: options.Width = None,
    dtype: Annotated[str | None, Option(help="Such as float32, float64 or bfloat16.")] = None,
    format: options.Format = None,
    param: options.Param = None,
    target: options.Target = "cpu",
    threads: options.Threads = None,
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Show the best logged configs: a matrix's on this machine, or all in the log."""
    from autosparse.device import device_for
    from autosparse.dtypes import numpy_dtype
    from autosparse.io import read
    from autosparse.ops import operator_named
    from autosparse.records.connection import display_name
    from autosparse.records.queries import best_records
    from autosparse.schedule.pin import Pin
    from autosparse.schedule.words import call_name, describe
    from autosparse.workload import thread_limit

    key: dict[str, object] = {
        "op": op and operator_named(op).name,
        "width": width,
        "dtype": dtype and numpy_dtype(dtype).name,
        "threads": None if threads is None else thread_limit(threads),
        "device": None if target == "cpu" else device_for(target).name,
    }
    if matrix is not None:
        fingerprint = read(matrix)[0].pattern.fingerprint
        key |= {
            "fingerprint": fingerprint,
            "device": device_for(target).name,
            "threads": 1 if target.startswith("cuda") else thread_limit(threads),
        }
    wanted = options.parameters(param)
    records = [record for record in best_records(db, Pin.of(format), **key) if _has(record.params, wanted)]
    if json:
        output.print_json([record.to_json() for record in records])
        return
    if not records:
        print(
            f"Nothing in {output.printable(display_name(db))} matches: run `autosparse tune`.",
            file=sys.stderr,
        )
    records.sort(key=lambda record: (record.device, record.threads))
    for (device, allowed), group in groupby(records, key=lambda record: (record.device, record.threads)):
        rows = [
            (
                record.matrix or f"{record.rows}x{record.cols} {record.fingerprint[:8]}",
                call_name(record.op, record.params, record.width, record.dtype),
                output.duration(record.seconds),
                output.times(record.speedup("default")),
                output.times(record.speedup("scipy") or record.speedup("cusparse")),
                describe(record.config),
            )
            for record in group
        ]
        header = ("matrix", "call", "time", "default", "cuSPARSE" if "(sm_" in device else "SciPy", "winner")
        output.print_table(rows, header, title=f"{device}, threads allowed: {allowed}")


def _has(params: dict[str, Any], wanted: dict[str, Any]) -> bool:
    """A shape is logged as a list, and may be asked for by its one size."""
    return all(
        params.get(name) in (v, list(v) if isinstance(v, tuple) else [v]) for name, v in wanted.items()
    )
