"""The options that commands share."""

import os
from ast import literal_eval
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Annotated, Any

from typer import Option

from autosparse.errors import InputError

MATRIX_HELP = "A matrix file, or a generator such as gen:rmat:scale=14."
TARGET_HELP = "cpu, cuda, cuda:N, or x86-64-v3 for generic AVX2 code."
OP_HELP = (
    "spmm, spmv, linear, gspmm, sddmm, gsddmm, softmax, attention, add, transpose, reshape, fill_empty_rows, "
    "segment_sum, segment_mean or segment_sqrt_n."
)

_SQLITE = b"SQLite format 3\0"

Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on standard output.")]
Db = Annotated[
    str | None,
    Option(
        metavar="PATH_OR_URL", help="The log. Default: $AUTOSPARSE_DB, or results.db in your data folder."
    ),
]
Width = Annotated[int | None, Option(min=0, max=2**31 - 1, help="The size of the dense operands' last axis.")]
Param = Annotated[
    list[str] | None, Option(metavar="NAME=VALUE", help="A parameter, such as reduce=max, heads=8 or E=8,1.")
]
Format = Annotated[
    str | None, Option(help="Keep to one format: csr, bsr, ell, sell, padded, dia or grouped.")
]
Dtype = Annotated[str | None, Option(help="Such as float32, float64 or bfloat16. Default: the matrix's.")]
Target = Annotated[str, Option(help=TARGET_HELP)]
Threads = Annotated[int | None, Option(help="The threads allowed. Default: all that this process may use.")]

Key = Annotated[str | None, Option(help="Which of a file's matrices.")]
Columns = Annotated[
    str | None, Option(metavar="SOURCE,TARGET[,WEIGHT]", help="An edge list's, by header or from 1.")
]
Renumber = Annotated[bool, Option("--renumber", help="Number an edge list's ids from 0, in sorted order.")]

Op = Annotated[str | None, Option(help=OP_HELP)]
Name = Annotated[str | None, Option(metavar="GLOB", help="Only the matrices whose logged names match.")]
Device = Annotated[
    str | None, Option(metavar="TEXT", help="Only the devices with this in their name, or any.")
]
Where = Annotated[list[str] | None, Option(metavar="RANGE", help="Such as 'density<0.01' or '1e5<=nnz<1e6'.")]


def reading(key: str | None, columns: str | None, renumber: bool) -> Any:
    """None if nothing was said of how to read the files."""
    from autosparse.io import Options

    return Options(key, columns, renumber) if key or columns or renumber else None


@contextmanager
def output_file(path: Path, db: str | None, mode: str = "w") -> Iterator[IO[Any]]:
    """It is written whole or not at all, and never over a log."""
    from autosparse.records.location import locate

    if isinstance(log := locate(db), Path) and log.resolve() == path.resolve():
        raise InputError(f"{path} is the log: write to another file")
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as old:
                if old.read(len(_SQLITE)) == _SQLITE:
                    raise InputError(f"{path} is a database: write to another file")
    new = path.with_name(f".{path.name}.{os.getpid()}") if path.is_file() or not path.exists() else path
    try:
        with new.open(mode, encoding=None if "b" in mode else "utf-8") as file:
            yield file
        if new != path:  # as it is for a pipe or a device
            new.replace(path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    finally:
        if new != path:
            new.unlink(missing_ok=True)


def parameters(settings: list[str] | None) -> dict[str, Any]:
    """Each value is a number, true or false, sizes with commas between them, or else a word."""
    found: dict[str, Any] = {}
    for name, equals, value in (setting.partition("=") for setting in settings or []):
        if not equals:
            raise InputError(f"--param must be NAME=VALUE, got {name!r}")
        found[name] = value
        with suppress(ValueError, SyntaxError, TypeError):
            found[name] = literal_eval({"true": "True", "false": "False"}.get(value, value))
    return found
