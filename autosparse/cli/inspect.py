"""`autosparse inspect`"""

from dataclasses import asdict
from typing import Annotated

from typer import Argument

from autosparse.cli import options, output


def inspect(matrix: Annotated[str, Argument(help=options.MATRIX_HELP)], json: options.Json = False) -> None:
    """Show a matrix's features."""
    from autosparse.api import load

    A = load(matrix)
    f = A.features
    if json:
        output.print_json(
            {"matrix": A.name, "dtype": A.dtype.name, "fingerprint": A.pattern.fingerprint, **asdict(f)}
        )
        return
    blocks = ("2x1", "3x1", "4x1", "2x2", "3x3", "4x4", "1x8")
    spread = f"variance {f.row_variance:.1f}, max {f.row_max:,}, skew {f.row_skew:.1f}"
    slices = f"slices of 8 {f.slice_padding['8']:.2f}, sorted slices {f.sorted_padding['8']:.2f}"
    rows = {
        "shape": f"{f.rows:,} x {f.cols:,}",
        "entries": f"{f.nnz:,} of {A.dtype}, density {f.density:.3g}",
        "row length": f"mean {f.row_mean:.1f}, {spread}",
        "empty rows": f"{f.empty_rows:,}",
        "bandwidth": f"{f.bandwidth:,}",
        "locality": f"{f.locality:.0%} of entries share a cache line with an earlier one in their row",
        "row overlap": f"{f.row_overlap:.0%} share a column with a row nearby",
        "diagonals": f"{f.diagonal_share:.0%} lie on a diagonal that is at least half full",
        "padding": f"ELL {f.ell_padding:.2f}, {slices}",
        "block fill": ", ".join(f"{shape} {f.block_fill[shape]:.2f}" for shape in blocks),
        "": "(padding and fill are values stored for each entry)",
    }
    output.print_table(rows.items(), title=A.name)
