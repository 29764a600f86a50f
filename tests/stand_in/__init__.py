"""A GPU's driver and compiler, played by the CPU and g++. The product takes them for the real ones."""

import ctypes
import functools
import os
import shlex
import subprocess
from pathlib import Path

from tvm_ffi import libinfo

HERE = Path(__file__).parent
NAME = "stand-in on the CPU (sm_90)"

FLAGS = [
    *("-std=c++17", "-w", "-fPIC", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),
    *(
        f"-I{path}"
        for path in (HERE / "include", libinfo.find_include_path(), libinfo.find_dlpack_include_path())
    ),
]

PRECOMPILED = ("cuda_runtime.h", "tvm/ffi/extra/cuda/device_guard.h", "tvm/ffi/function.h")

# Its last arguments are: SOURCE -o LIBRARY
NVCC = """#!/bin/bash
case $1 in --version | --dryrun) echo stand-in; exit ;; esac
exec {compile} -xc++ "${{@: -3}}"
"""


@functools.cache
def install(folder):
    """Returns the environment in which a process finds them, and the driver, which is now loaded here."""
    folder.mkdir(exist_ok=True)
    driver, headers = folder / "libcuda.so.1", folder / "headers.h"
    headers.write_text("".join(f"#include <{name}>\n" for name in PRECOMPILED))
    subprocess.run(["g++", *FLAGS, "-xc++-header", headers], check=True)
    soname = f"-Wl,-soname,{driver.name}"
    subprocess.run(["g++", *FLAGS, "-O1", "-shared", soname, HERE / "driver.cc", "-o", driver], check=True)
    command = ["g++", *FLAGS, "-shared", "-include", headers, "-Wl,--no-as-needed", driver]
    (folder / "nvcc").write_text(NVCC.format(compile=shlex.join(map(str, command))))
    (folder / "nvcc").chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}", "LD_LIBRARY_PATH": str(folder)}, ctypes.CDLL(
        str(driver)
    )
