"""`autosparse best`"""

import sys
from itertools import groupby
from typing import Annotated

from typer import Argument, Option

from autosparse.cli import options, output


def best(
    matrix: Annotated[str | None, Argument(help=options.MATRIX_HELP)] = None,
    op: Annotated[str | None, Option(help="spmm or spmv.")] = None,
    width: options.Width = None,
    dtype: Annotated[str | None, Option(help="float32 or float64.")] = None,
    format: options.Format = None,
    target: options.Target = "cpu",
    threads: options.Threads = None,
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Show the best logged configs: a matrix's on this machine, or all in the log."""
    from autosparse.device import device_for
    from autosparse.io import read
    from autosparse.ops import operator_named
    from autosparse.records.connection import display_name
    from autosparse.records.queries import best_records
    from autosparse.schedule.pin import Pin
    from autosparse.schedule.words import describe
    from autosparse.workload import kernel_dtype, thread_limit

    key: dict[str, object] = {
        "op": op and operator_named(op).name,
        "width": width and operator_named("spmm").feature_shape(width)[0],
        "dtype": dtype and kernel_dtype(dtype).name,
        "threads": None if threads is None else thread_limit(threads),
        "device": None if target == "cpu" else device_for(target).name,
    }
    if matrix is not None:
        fingerprint = read(matrix)[0].pattern.fingerprint
        key |= {
            "fingerprint": fingerprint,
            "device": device_for(target).name,
            "threads": thread_limit(threads),
        }
    records = best_records(db, Pin.of(format), **key)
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
                output.call_name(record.op, record.width, record.dtype),
                output.duration(record.seconds),
                output.times(record.speedup("default")),
                output.times(record.speedup("scipy")),
                describe(record.config),
            )
            for record in group
        ]
        header = ("matrix", "call", "time", "default", "SciPy", "winner")
        output.print_table(rows, header, title=f"{device}, threads allowed: {allowed}")
