"""Shared libraries that are held as bytes."""

import tempfile
from typing import Any


def load_library(library: bytes, *, for_ever: bool = True) -> Any:
    """Load a library. Unless it is for ever, it is unloaded with the last of its functions."""
    import tvm_ffi

    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(library)
        file.flush()
        return tvm_ffi.load_module(file.name, keep_module_alive=for_ever)
