"""Generated kernels on disk, in a folder that only the user can reach."""

import contextlib
import functools
import hashlib
import os
import tempfile
import threading
import warnings
from collections.abc import Callable
from pathlib import Path

from platformdirs import user_cache_path

_MAX_FILES = 2000

# A fork waits for the compiler, so that the child does not inherit it half way through a job.
compiling = threading.RLock()
os.register_at_fork(
    before=compiling.acquire, after_in_parent=compiling.release, after_in_child=compiling.release
)


def cached(key: str, generate: Callable[[], bytes]) -> bytes:
    """The code stored under this key. If it is missing or damaged, it is generated and stored."""
    try:
        path = _private_folder() / f"{_digest(key.encode())}.kernel"
    except OSError as error:
        warnings.warn(f"autosparse is not caching kernels: {error}", stacklevel=1)
        return generate()
    with contextlib.suppress(OSError):
        checksum, _, code = path.read_bytes().partition(b"\n")
        if checksum == _digest(key.encode() + code).encode():
            path.touch()
            return code
    code = generate()
    try:
        _store(path, _digest(key.encode() + code).encode() + b"\n" + code)
    except OSError as error:
        warnings.warn(f"autosparse is not caching kernels in {path.parent}: {error.strerror}", stacklevel=1)
    return code


@functools.cache
def source_digest() -> str:
    """Changes with any file that a kernel's code comes from."""
    package = Path(__file__).parents[1]
    folders = ("codegen", "formats", "ops", "schedule")
    files = sorted(f for name in folders for f in (package / name).rglob("*") if f.suffix in (".py", ".ll"))
    files.append(package / "frame.py")
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _private_folder() -> Path:
    folder = Path(os.environ.get("AUTOSPARSE_CACHE") or user_cache_path("autosparse")) / "kernels"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError(f"other users can write to {folder}, and its files are run as code")
    return folder


def _store(path: Path, content: bytes) -> None:
    with tempfile.NamedTemporaryFile("wb", dir=path.parent, suffix=".kernel", delete=False) as file:
        file.write(content)
    Path(file.name).replace(path)
    files = list(path.parent.glob("*.kernel"))
    if len(files) > _MAX_FILES:
        with contextlib.suppress(FileNotFoundError):  # another process is at the same job
            for old in sorted(files, key=lambda file: file.stat().st_mtime)[: _MAX_FILES // 4]:
                old.unlink()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
