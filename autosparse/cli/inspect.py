"""The `autosparse inspect` command."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from autosparse import display
from autosparse.cli import options
from autosparse.errors import InputError

if TYPE_CHECKING:
    from autosparse.api.tensor import SparseTensor

_MAIN_OPERATORS = ("spmv", "spmm", "linear", "sddmm", "gspmm", "attention")
_COMPLEX_OPERATORS = ("spmv", "spmm")  # the others take no complex numbers
_PICTURE_SIDE, _LEAST_SIDE = 24, 4  # cells
_WIDTH = 64
_WIDTH_HELP = f"The width that formats are predicted for. Default: {_WIDTH}, or one vector for a solve."


def inspect(
    matrix: Annotated[str, Argument(help=options.MATRIX_HELP)],
    op: Annotated[str | None, Option(help=f"{options.OP_HELP} Default: the main ones.")] = None,
    width: Annotated[int | None, Option(min=1, max=2**20, help=_WIDTH_HELP)] = None,
    dtype: options.Dtype = None,
    param: options.Param = None,
    key: options.Key = None,
    columns: options.Columns = None,
    renumber: options.Renumber = False,
    header: options.Header = None,
    dense: options.Dense = False,
    bipartite: options.Bipartite = False,
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Show a matrix's pattern and features, and the format that is predicted for each operator."""
    from autosparse.api.tuning import load
    from autosparse.knobs import Config
    from autosparse.matrix.features import thumbnail
    from autosparse.schedule.words import describe

    if param and op is None:
        raise InputError("--param needs --op")
    A = load(
        matrix, key=key, columns=columns, renumber=renumber, header=header, dense=dense, bipartite=bipartite
    )
    calls = _main_calls(A) if op is None else {op: options.parameters(param)}
    if width is None and op != "solve_triangular":
        width = _WIDTH
    predictions = list(_predictions(A, calls, width, dtype, db))
    if json:
        names = {"matrix": A.name, "dtype": A.dtype.name, "fingerprint": A.pattern.fingerprint}
        display.print_json({**names, **asdict(A.features), "predictions": predictions})
        return
    print(display.table(_features(A).items(), title=A.name))
    if A.nnz:
        sides = (max(_LEAST_SIDE, round(_PICTURE_SIDE * side / max(A.shape))) for side in A.shape)
        print(display.picture(thumbnail(A.pattern, *sides), A.features.density))
    rows = []
    for each in predictions:
        drivers = ", ".join(
            f"{name} {value:{',.0f' if value >= 100 else '.3g'}}" for name, value in each["drivers"].items()
        )
        rows.append((each["call"], display.times(each["speedup"]), describe(Config(each["config"]))))
        if drivers:
            rows.append(("", "", f"driven by: {drivers}"))
    if rows:
        print(display.table(rows, ("call", "over default", "predicted")))
    elif A.nnz:
        print("The cost model in use has not seen enough like this to predict, so the default is used.")


def _features(A: SparseTensor) -> dict[str, str]:
    """Return the lines of the table of features, by their labels."""
    f, blocks = A.features, ("2x1", "3x1", "4x1", "2x2", "3x3", "4x4", "1x8")
    spread = f"variance {f.row_variance:.1f}, max {f.row_max:,}, skew {f.row_skew:.1f}"
    slices = f"slices of 8 {f.slice_padding['8']:.2f}, sorted slices {f.sorted_padding['8']:.2f}"
    return {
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


def _main_calls(A: SparseTensor) -> dict[str, dict[str, Any]]:
    operators = _COMPLEX_OPERATORS if A.dtype.kind == "c" else _MAIN_OPERATORS
    return {op: {"reduce": "max"} if op == "gspmm" else {} for op in operators}


def _predictions(
    A: SparseTensor, calls: dict[str, dict[str, Any]], width: int | None, dtype: str | None, db: str | None
) -> Iterator[dict[str, Any]]:
    """Yield the model's prediction for each operator, with its parameters, that the model knows."""
    from autosparse.api.request import KernelRequest
    from autosparse.dispatch.lookups import predictor_for
    from autosparse.ops import operator_named
    from autosparse.schedule.words import call_name

    for op, params in calls.items():
        takes_width = not all(operand.scalar for operand in operator_named(op).operands)
        request = KernelRequest.of(
            op, A, width=width if takes_width else None, dtype=dtype, format=None, params=params
        )
        if predictor := predictor_for(request.workload, request.pin, db):
            best, signature = predictor.best(), request.workload.signature
            call = call_name(op, params, signature.width, signature.dtype.name)
            choice = {"format": best.config.format, "config": dict(best.config), "speedup": best.speedup}
            yield {"op": op, "call": call, **choice, "drivers": predictor.drivers(best.config)}
