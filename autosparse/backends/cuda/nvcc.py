"""From a .cu file to a function that can be called."""

import functools
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from autosparse.errors import DeviceError, InputError
from autosparse.runtime.libraries import load_library


def find() -> str:
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin")
    if (path := shutil.which("nvcc") or shutil.which("nvcc", path=toolkit)) is None:
        raise InputError(
            f"target 'cuda' needs nvcc, which is neither on PATH nor in {toolkit}: "
            "install NVIDIA's CUDA Toolkit, or set CUDA_HOME to where it is"
        )
    return path


@functools.cache
def version() -> str:
    return _run("--version")


def build(source: str, arch: str) -> bytes:
    """A shared library. Fast math stays off, since it would lose NaN and subnormal numbers."""
    from tvm_ffi import libinfo

    includes = (f"-I{path}" for path in (libinfo.find_include_path(), libinfo.find_dlpack_include_path()))
    flags = f"-std=c++17 -O2 -w -arch={arch} -shared -Xcompiler -fPIC -cudart shared".split()
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "kernel.cu")).write_text(source)
        _run(*flags, *includes, *_runtime_paths(), str(file), "-o", str(library := file.with_suffix(".so")))
        return library.read_bytes()


def load(library: bytes) -> Any:
    return load_library(library)["task"]


@functools.cache
def _runtime_paths() -> list[str]:
    """So that a library finds the toolkit's libcudart, wherever that is installed."""
    folders = re.findall(r'"-L([^"]+)"', _run("--dryrun", "-shared", "kernel.cu"))
    return [f"-Xlinker=-rpath={folder}" for folder in dict.fromkeys(folders) if not folder.endswith("stubs")]


def _run(*args: str) -> str:
    done = subprocess.run([find(), *args], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise DeviceError(f"nvcc failed: {' '.join(done.stdout.split())[:400]}")
    return done.stdout
