"""The options that commands share."""

from typing import Annotated

from typer import Option

MATRIX_HELP = "A .mtx or .npz file, or a generator such as gen:rmat:scale=14."

Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on standard output.")]
Db = Annotated[
    str | None,
    Option(
        metavar="PATH_OR_URL", help="The log. Default: $AUTOSPARSE_DB, or results.db in your data folder."
    ),
]
Width = Annotated[int | None, Option(help="The dense operand's number of columns, for spmm.")]
Format = Annotated[
    str | None, Option(help="Keep to one format: csr, bsr, ell, sell, padded, dia or grouped.")
]
Target = Annotated[str, Option(help="cpu, or x86-64-v3 for generic AVX2 code.")]
Threads = Annotated[int | None, Option(help="The threads allowed. Default: all that this process may use.")]
