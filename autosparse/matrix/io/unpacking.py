"""A file's bytes, uncompressed in memory."""

import bz2
import gzip
import lzma
import mmap
import os
from pathlib import Path, PurePath
from typing import Any

from autosparse.errors import InputError
from autosparse.matrix.io.limits import require_memory

COMPRESSED: dict[str, Any] = {".gz": gzip.open, ".tgz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}

_BLOCK = 1 << 22
_ANY_RATIO_UP_TO, _MAX_RATIO = 64 << 20, 200  # matrices as text shrink about five times


def content_of(path: Path) -> Any:
    """Return a file's uncompressed bytes. A large plain file is memory-mapped, which saves a copy."""
    with path.open("rb") as file:
        if path.suffix.lower() not in COMPRESSED and os.fstat(file.fileno()).st_size > _BLOCK:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return read_unpacked(file, path)


def read_unpacked(file: Any, name: PurePath) -> Any:
    """Read an open file, and uncompress it if its name says so."""
    if not (opener := COMPRESSED.get(name.suffix.lower())):
        return file.read()
    content, unpacked = bytearray(), opener(file)
    try:
        while block := unpacked.read1(_BLOCK):
            content += block
            if len(content) > max(_ANY_RATIO_UP_TO, _MAX_RATIO * file.tell()):
                raise InputError(f"it unpacks to over {_MAX_RATIO} times its size, which is the limit")
            if len(content) // _BLOCK != (len(content) - len(block)) // _BLOCK:
                require_memory(2 * len(content), "unpacking it")
    except EOFError:
        raise InputError(f"it is cut off at byte {file.tell():,}") from None
    return content
