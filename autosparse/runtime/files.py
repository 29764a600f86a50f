"""Writing a file whole or not at all."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a new file's path. If the block ends well, that file takes the place and mode of `path`."""
    with tempfile.TemporaryDirectory(prefix=".autosparse-", dir=path.parent) as folder:
        yield (new := Path(folder, path.name))
        if path.exists():
            shutil.copymode(path, new)
        new.replace(path)
