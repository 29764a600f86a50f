"""The folders of 10x Genomics: a Matrix Market file, beside tables that name its rows and columns.

GEO puts a sample's name before each file's, as in GSM1_matrix.mtx.gz.
"""

import re
from pathlib import Path

_MATRIX = re.compile(r"(?!\.)(.*)matrix\.mtx(\.gz)?", re.IGNORECASE)
_LABELS = re.compile(r"(.*)(barcodes|features|genes)\.tsv(\.gz)?", re.IGNORECASE)
_DEPTH = 3  # as in outs/filtered_gene_bc_matrices/hg19


def matrices_under(folder: Path) -> list[str]:
    """Return the relative paths of a folder's matrices. One that lies beside its `.gz` counts once."""
    paths = (path for depth in range(_DEPTH + 1) for path in folder.glob("*/" * depth + "*"))
    names = {str(path.relative_to(folder)) for path in paths if _MATRIX.fullmatch(path.name)}
    return sorted(names - {f"{name}.gz" for name in names})


def matrix_labelled_by(path: Path) -> Path | None:
    """Return the matrix beside a file of barcodes or features, or None if it is no such file."""
    if not (labels := _LABELS.fullmatch(path.name)):
        return None
    siblings = ((each, _MATRIX.fullmatch(each.name)) for each in path.parent.iterdir())
    return next((each for each, matrix in siblings if matrix and matrix[1] == labels[1]), None)
