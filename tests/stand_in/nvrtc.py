"""A stand-in for `cuda.bindings.nvrtc`. Its cubins are shared libraries for driver.cc."""

import os
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

FLAGS = ["-std=c++17", "-w", "-fPIC", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]

_ENTRY = 'extern "C" void {0}_entry(void** arguments) {{ stand_in::call({0}, arguments); }}\n'


def nvrtcVersion():
    return 0, 13, 0


def nvrtcCreateProgram(source, name, header_count, headers, header_names):
    return 0, SimpleNamespace(source=source.decode(), log=b"", cubin=b"")


def nvrtcCompileProgram(program, option_count, options):
    built = Path(os.environ["STAND_IN"])
    if folder := os.environ.get("STAND_IN_KEEPS_SOURCES"):  # which is how a checking folder gets them
        digest = re.match(r"// Kernel (\w+)", program.source)[1]
        Path(folder, f"{digest}.cu").write_text(program.source)
    kernels = set(re.findall(r"__launch_bounds__\([\d, ]+\) (\w+)", program.source))
    source = program.source + "".join(map(_ENTRY.format, kernels))
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        link = ["-shared", "-o", library, "-xnone", built / "libcuda.so.1"]
        command = ["g++", *FLAGS, "-include", built / "device.h", "-xc++", "-", *link]
        done = subprocess.run(command, input=source.encode(), capture_output=True)
        program.log = done.stderr
        if not done.returncode:
            program.cubin = library.stat().st_size.to_bytes(8, "little") + library.read_bytes()
    return (done.returncode,)


def nvrtcGetProgramLogSize(program):
    return 0, len(program.log)


def nvrtcGetProgramLog(program, buffer):
    buffer[:] = program.log
    return (0,)


def nvrtcGetCUBINSize(program):
    return 0, len(program.cubin)


def nvrtcGetCUBIN(program, buffer):
    buffer[:] = program.cubin
    return (0,)


def nvrtcDestroyProgram(program):
    return (0,)
