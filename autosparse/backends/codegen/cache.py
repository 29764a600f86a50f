"""Machine code and remembered choices on disk, in a folder that no other user can write to."""

import contextlib
import errno
import functools
import hashlib
import os
import re
import tempfile
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from autosparse.errors import CompileError, TuningError
from autosparse.runtime.files import replacing

_MAX_FILES = 2000
_OWN_NAME = re.compile(r"[0-9a-f]{64}\.kernel")
_CHECKSUM_LINE = re.compile(rb"[0-9a-f]{64}\n")

# A fork waits for the compiler, so that the child does not inherit it half way through a job.
compiling = threading.RLock()
os.register_at_fork(
    before=compiling.acquire, after_in_parent=compiling.release, after_in_child=compiling.release
)


def compiled(key: str, what: str, compile: Callable[..., bytes], *args: Any) -> bytes:
    """Return the machine code for this key. On a miss, `compile(*args)` makes it in the helper process."""

    def generate() -> bytes:
        from autosparse.runtime import service

        try:
            return service.run(compile, *args)
        except ImportError as error:
            raise CompileError(
                f"the kernel cache {_folder()} lacks {what}, and it cannot be compiled here ({error}): "
                "install apache-tvm, or fill the cache by running the same program on the same kind of "
                "processor where that is installed"
            ) from None

    return cached(key, generate)


def is_cached(key: str) -> bool:
    return _path_in(_folder(), key).exists()


def forget(key: str) -> None:
    with contextlib.suppress(OSError):
        _path_in(_private_folder(), key).unlink()


def cached(key: str, generate: Callable[[], bytes]) -> bytes:
    """Return what is stored under this key. If that is missing or damaged, generate and store it."""
    try:
        path = _path_in(_private_folder(), key)
    except OSError as error:
        _say_once(f"autosparse is not caching kernels in {_folder()}: {error.strerror}")
        return generate()
    with contextlib.suppress(OSError):
        checksum, _, code = path.read_bytes().partition(b"\n")
        if checksum == _digest(key.encode() + code).encode():
            with contextlib.suppress(OSError):  # a read-only cache still serves
                path.touch()
            return code
        _say_once(f"autosparse is building damaged kernels again in {path.parent}")
    code = generate()
    try:
        _store(path, _digest(key.encode() + code).encode() + b"\n" + code)
    except OSError as error:
        _say_once(f"autosparse is not caching kernels in {path.parent}: {error.strerror}")
    return code


def require_cache() -> None:
    """Tuning builds hundreds of kernels, and the winner would have to be built again in every process."""
    try:
        with tempfile.TemporaryFile(dir=_private_folder(), buffering=0) as probe:
            probe.write(b"?")
    except OSError as error:
        raise TuningError(
            f"cannot write the kernel cache {_folder()}: {error.strerror}. Set AUTOSPARSE_CACHE elsewhere"
        ) from None


@functools.cache
def _say_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)


@functools.cache
def source_digest() -> str:
    """Return a digest of the package's source, so that a kernel is never taken from other code's cache."""
    digest = hashlib.sha256()
    for folder, subfolders, names in os.walk(Path(__file__).parents[2]):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith((".py", ".ll", ".cuh"))):
            digest.update(Path(folder, name).read_bytes())
    return digest.hexdigest()


def _folder() -> Path:
    return _as_first_met(os.environ.get("AUTOSPARSE_CACHE") or user_cache_path("autosparse")) / "kernels"


@functools.cache
def _as_first_met(folder: str | Path) -> Path:
    """A relative path stays the same folder after `os.chdir`."""
    return Path(folder).absolute()


def _path_in(folder: Path, key: str) -> Path:
    return folder / f"{_digest(f'{key} {source_digest()}'.encode())}.kernel"


def _private_folder() -> Path:
    folder = _folder()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022:
        raise PermissionError(errno.EPERM, "other users can write there, and its files are run as code")
    return folder


def _store(path: Path, content: bytes) -> None:
    with replacing(path) as new:
        new.touch(0o600)
        new.write_bytes(content)
    _evict(path.parent)


def _evict(folder: Path) -> None:
    """Delete the least recently used quarter of a full cache, and only files that the cache wrote."""
    named = [file for file in folder.iterdir() if _OWN_NAME.fullmatch(file.name)]
    if len(named) <= _MAX_FILES:
        return
    with contextlib.suppress(FileNotFoundError):  # another process is at the same job
        own = sorted(filter(_starts_with_checksum, named), key=lambda file: file.stat().st_mtime)
        if len(own) > _MAX_FILES:
            for old in own[: _MAX_FILES // 4]:
                old.unlink()


def _starts_with_checksum(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(_CHECKSUM_LINE.fullmatch(file.readline(100)))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
