"""The options that commands share."""

from ast import literal_eval
from contextlib import suppress
from typing import Annotated, Any

from typer import Option

from autosparse.errors import InputError

MATRIX_HELP = "A matrix file, or a generator such as gen:rmat:scale=14."
TARGET_HELP = "cpu, cuda, cuda:N, or x86-64-v3 for generic AVX2 code."
OP_HELP = (
    "spmm, spmv, linear, gspmm, sddmm, gsddmm, softmax, attention, add, transpose, reshape, fill_empty_rows, "
    "segment_sum, segment_mean, segment_sqrt_n, spgemm or solve_triangular."
)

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
    str | None, Option(metavar="SOURCE,TARGET[,WEIGHT]", help="An edge list's columns, by name or from 1.")
]
Renumber = Annotated[bool, Option("--renumber", help="Number an edge list's ids from 0, in sorted order.")]
Header = Annotated[
    bool | None, Option("--header/--no-header", help="Whether a table's first row is a header or sizes.")
]
Dense = Annotated[bool, Option("--dense", help="Read a table of numbers as a dense matrix, not as edges.")]
Bipartite = Annotated[bool, Option("--bipartite", help="Give an edge list's rows and columns their own ids.")]

Op = Annotated[str | None, Option(help=OP_HELP)]
Name = Annotated[str | None, Option(metavar="GLOB", help="Only the matrices whose logged names match.")]
Device = Annotated[
    str | None, Option(metavar="TEXT", help="Only the devices with this in their name, or any.")
]
Where = Annotated[list[str] | None, Option(metavar="RANGE", help="Such as 'density<0.01' or '1e5<=nnz<1e6'.")]


def reading(*values: Any) -> Any:
    """Return the options for reading matrix files, or None if none was given."""
    from autosparse.matrix.io import Options

    given = Options(*values)
    return None if given == Options() else given


def parameters(settings: list[str] | None) -> dict[str, Any]:
    """Parse `--param` settings. A value is a number, true or false, comma-separated sizes, or else a word."""
    found: dict[str, Any] = {}
    for name, equals, value in (setting.partition("=") for setting in settings or []):
        if not equals:
            raise InputError(f"--param must be NAME=VALUE, got {name!r}")
        found[name] = value
        with suppress(ValueError, SyntaxError, TypeError):
            found[name] = literal_eval({"true": "True", "false": "False"}.get(value, value))
    return found
