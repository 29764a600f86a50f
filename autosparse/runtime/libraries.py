"""Shared libraries that are held as bytes."""

import tempfile
from typing import Any


def load_library(library: bytes) -> Any:
    import tvm_ffi

    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(library)
        file.flush()
        return tvm_ffi.load_module(file.name)
