"""Compiling CUDA source to machine code with NVRTC, which needs no GPU."""

from importlib import import_module
from typing import Any

from autosparse.errors import DeviceError, InputError
from autosparse.hardware.driver import INSTALL_ADVICE

# With its own cache, NVRTC would load and start the driver.
_OPTIONS = (b"--std=c++17", b"--disable-warnings", b"--no-cache")

UNFUSED = "// Compile with --fmad=false\n"  # a line by which a source asks that each product be rounded


def require() -> Any:
    """Return NVRTC's bindings, or say how to install it."""
    try:
        api = import_module("cuda.bindings.nvrtc")
        api.nvrtcVersion()  # loads the library
    except (ImportError, RuntimeError):
        raise InputError(f"compiling for a GPU needs cuda-bindings and NVRTC: {INSTALL_ADVICE}") from None
    return api


def options_for(source: str, arch: str) -> list[bytes]:
    """Return the options for a .cu file. Fast math stays off: it would lose NaN and subnormal numbers."""
    rounding = [b"--fmad=false"] if UNFUSED in source else []
    return [f"--gpu-architecture={arch}".encode(), *_OPTIONS, *rounding]


def compile_cubin(source: str, arch: str) -> bytes:
    api = require()
    options = options_for(source, arch)
    program = _checked(api.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        [status] = api.nvrtcCompileProgram(program, len(options), options)
        if status:
            log = _output(program, api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog)
            message = " ".join(log.rstrip(b"\0").decode(errors="replace").split())
            raise DeviceError(f"NVRTC could not compile a kernel for {arch}: {message[:400]}")
        return _output(program, api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN)
    finally:
        api.nvrtcDestroyProgram(program)


def _output(program: Any, get_size: Any, get_contents: Any) -> bytes:
    buffer = bytearray(_checked(get_size(program)))
    _checked(get_contents(program, buffer))
    return bytes(buffer)


def _checked(returned: tuple[Any, ...]) -> Any:
    status, *results = returned
    if status:
        raise DeviceError(f"NVRTC failed: {status!r}")
    return results[0] if results else None
