"""A dense matrix written as text, with a line for each row."""

import itertools
from typing import Any

import numpy as np

from autosparse.errors import InputError
from autosparse.matrix.entries import Entries, from_dense
from autosparse.matrix.io.edge_layout import NUMBER, fields_of, separator_of, table_lines
from autosparse.matrix.io.options import Options
from autosparse.matrix.io.text import Table, decimal_mark, lines_of

_HEAD_LINES = 200


def read_dense(content: Any, options: Options) -> Entries:
    """Read the nonzero elements. The first line is a row, unless `options.header` is set."""
    lines = table_lines(list(itertools.islice(lines_of(content), _HEAD_LINES)), named=False)
    header_lines = 1 if options.header else 0
    if len(lines) <= header_lines:
        raise InputError("it holds no rows")
    first = lines[header_lines]
    separator = separator_of(first)
    fields = fields_of(first, separator)
    if options.header:
        names = fields_of(lines[0], separator)
        if len(names) != len(fields) or not names[0]:
            raise lines[0].error("the first column could be row labels: save the matrix without them")
    elif not any(map(NUMBER.fullmatch, fields)):
        raise first.error("expected numbers; if this is a header, pass header=True (or --header)")
    elif options.header is None and len(fields) > 2 and fields == [str(n) for n in range(len(fields))]:
        raise first.error(
            "this could be a header or a row: pass header=True or False (--header, --no-header)"
        )
    dtypes = dict.fromkeys(range(len(fields)), "float64")
    decimal = decimal_mark(content, first, separator)
    table = Table(content, first.start, first.number, separator, len(fields), dtypes, decimal)
    return from_dense(np.column_stack(table.columns(f"{len(fields)} numbers")))
