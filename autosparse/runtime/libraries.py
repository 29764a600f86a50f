"""Shared libraries that are held as bytes."""

import tempfile
from typing import Any


def load_library(library: bytes) -> Any:
    """Load a library, which is unloaded with the last of its functions."""
    import tvm_ffi

    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(library)
        file.flush()
        return tvm_ffi.load_module(file.name, keep_module_alive=False)
