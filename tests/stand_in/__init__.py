"""A GPU's driver, compiler and cuSPARSE, played by the CPU and g++, which the product takes for real."""

import ctypes
import functools
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

from stand_in import nvrtc

HERE = Path(__file__).parent
NAME = "stand-in on the CPU (sm_90)"

_SITECUSTOMIZE = """import operator, stand_in
stand_in.replace_libraries(operator.setitem, setattr)
"""


@functools.cache
def build(folder):
    """Build the libraries in a folder, and return the environment in which a new process uses them."""
    folder.mkdir(exist_ok=True)
    compile = ["g++", *nvrtc.FLAGS]
    subprocess.run([*compile, "-xc++-header", shutil.copy(HERE / "device.h", folder)], check=True)
    for source, name in (("driver.cc", "libcuda.so.1"), ("cusparse.cc", "cusparse.so")):
        link = ["-shared", f"-Wl,-soname,{name}", "-o", folder / name]
        subprocess.run([*compile, "-O1", HERE / source, *link], check=True)
    (folder / "stand_in").symlink_to(HERE)
    (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    python_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return {"STAND_IN": str(folder), "LD_LIBRARY_PATH": str(folder), "PYTHONPATH": python_path}


def with_cuda_runtime(folder):
    """Return a library path on which TVM can load its CUDA runtime, as it does on a machine with a GPU."""
    runtime = Path(find_spec("tvm").origin).with_name("lib") / "libtvm_runtime_cuda.so"
    needed = subprocess.check_output(["nm", "--dynamic", "--undefined-only", runtime], text=True)
    source = "".join(f"int {name}() {{ return 1; }}\n" for name in re.findall(r" (_*cu\w+)", needed))
    (versions := folder / "versions").write_text("libcudart.so.13 { global: *; };")
    link = ["-shared", "-fPIC", f"-Wl,--version-script={versions}", "-o", folder / "libcudart.so.13"]
    subprocess.run(["gcc", "-xc", "-", *link], input=source.encode(), check=True)
    return f"{folder}:{os.environ['LD_LIBRARY_PATH']}"


def replace_libraries(setitem, setattr):
    """Put the stand-ins for NVRTC and cuSPARSE in place. The driver's needs only to be found or loaded."""
    from cuda import pathfinder

    load = pathfinder.load_nvidia_dynamic_lib
    cusparse = SimpleNamespace(abs_path=str(Path(os.environ["STAND_IN"], "cusparse.so")))
    setattr(
        pathfinder, "load_nvidia_dynamic_lib", lambda name: cusparse if name == "cusparse" else load(name)
    )
    setitem(sys.modules, "cuda.bindings.nvrtc", nvrtc)


class Driver:
    """The stand-in's driver, loaded into this process. Its attributes are its counters and switches."""

    def __init__(self):
        vars(self)["_library"] = ctypes.CDLL(str(Path(os.environ["STAND_IN"], "libcuda.so.1")))

    def __getattr__(self, name):
        return ctypes.c_long.in_dll(self._library, f"stand_in_{name}").value

    def __setattr__(self, name, value):
        ctypes.c_long.in_dll(self._library, f"stand_in_{name}").value = value
