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
    from autosparse.records.connection import display_name
    from autosparse.records.queries import best_records
    from autosparse.schedule.pin import Pin
    from autosparse.schedule.words import call_name, describe
    from autosparse.workload import thread_limit

    wanted = options.parameters(param)
    if op:
        width, wanted = _as_logged(op, width, wanted)
    key: dict[str, object] = {
        "op": op,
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
    records = [
        record
        for record in best_records(db, Pin.of(format), **key)
        if all(_matches(record.params.get(name), value) for name, value in wanted.items())
    ]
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


def _as_logged(op: str, width: int | None, params: dict[str, Any]) -> tuple[int | None, dict[str, Any]]:
    """The width and parameters of the record that `tune` would write. What was not given matches any."""
    import numpy as np

    from autosparse.ops.structural import Structural
    from autosparse.ops.terms import VALUE
    from autosparse.signature import Signature, requested

    operator, features = requested(op, width, params)
    if isinstance(operator.formula, Structural):
        return None, {}
    heads: Any = features.pop(VALUE.name, ())
    signature = Signature.of(operator, features, heads, np.dtype(np.float32))
    given = {name: v for name, v in signature.params.items() if name in params or name not in operator.params}
    return (signature.width if operator.operands else None), given


def _matches(logged: Any, wanted: Any) -> bool:
    """A shape is logged as a list, and None in it is any size."""
    if not isinstance(logged, list):
        return logged == wanted
    sizes = wanted if isinstance(wanted, list | tuple) else [wanted]
    return len(sizes) == len(logged) and all(n in (None, size) for n, size in zip(sizes, logged, strict=True))
