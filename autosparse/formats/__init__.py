"""The formats, one to a file. Each says how rows are packed and walked; `layout` does the rest."""

from autosparse.errors import InputError
from autosparse.formats.base import Format
from autosparse.formats.bsr import Bsr
from autosparse.formats.csr import Csr
from autosparse.formats.dia import Dia
from autosparse.formats.ell import Ell
from autosparse.formats.grouped import Grouped
from autosparse.formats.sell import Sell

FORMATS: dict[str, type[Format]] = {cls.name: cls for cls in (Csr, Bsr, Sell, Ell, Dia, Grouped)}


def format_named(name: object) -> type[Format]:
    if not isinstance(name, str) or name not in FORMATS:
        raise InputError(f"unknown format {name!r}: choose from {', '.join(FORMATS)}")
    return FORMATS[name]
