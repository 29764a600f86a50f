"""Generated kernels on disk, in a folder that only the user can reach."""

import contextlib
import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

from platformdirs import user_cache_path

_MAX_FILES = 2000


def cached(key: str, generate: Callable[[], str]) -> str:
    """The text stored under this key. If it is missing or damaged, it is generated and stored."""
    try:
        path = _private_folder() / f"{_digest(key)}.kernel"
    except OSError as error:
        warnings.warn(f"autosparse is not caching kernels: {error}", stacklevel=1)
        return generate()
    with contextlib.suppress(OSError, UnicodeDecodeError):
        checksum, _, text = path.read_text().partition("\n")
        if checksum == _digest(key + text):
            path.touch()
            return text
    text = generate()
    try:
        _store(path, f"{_digest(key + text)}\n{text}")
    except OSError as error:
        warnings.warn(f"autosparse is not caching kernels in {path.parent}: {error.strerror}", stacklevel=1)
    return text


def _private_folder() -> Path:
    folder = Path(os.environ.get("AUTOSPARSE_CACHE") or user_cache_path("autosparse")) / "kernels"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError(f"other users can write to {folder}, and its files are run as code")
    return folder


def _store(path: Path, text: str) -> None:
    with tempfile.NamedTemporaryFile("w", dir=path.parent, suffix=".kernel", delete=False) as file:
        file.write(text)
    Path(file.name).replace(path)
    files = list(path.parent.glob("*.kernel"))
    if len(files) > _MAX_FILES:
        with contextlib.suppress(FileNotFoundError):  # another process is at the same job
            for old in sorted(files, key=lambda file: file.stat().st_mtime)[: _MAX_FILES // 4]:
                old.unlink()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
