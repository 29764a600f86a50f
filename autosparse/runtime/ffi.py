"""Loading and calling machine code through the C interface of TVM's FFI library.

Its Python package would import torch and ml_dtypes, which takes ten times as long as all else that a first
product needs. The layouts here are those of `tvm/ffi/c_api.h` and `dlpack.h`.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from autosparse.errors import CompileError

# The type indices of values
_NONE, _INT, _BOOL, _TENSOR, _TEXT, _BYTES = 0, 1, 2, 7, 8, 9
_FIRST_OBJECT, _FUNCTION = 64, 68
_ANY, _BYTE_ARRAY = struct.Struct("iIq"), struct.Struct("Pq")
_DL_TENSOR = struct.Struct("PiiiiPPq")  # data, device type and id, axes, dtype, shape, strides, offset
_DL_CPU, _OBJECT_HEADER = 1, 24


class Object:
    """A reference to one of the library's objects: a function, a module or the loader."""

    def __init__(self, type_index: int, handle: int) -> None:
        self.type_index, self.handle, self._release = type_index, handle, _library().TVMFFIObjectDecRef

    def __del__(self) -> None:
        self._release(self.handle)

    def __call__(self, *args: Any) -> Any:
        """Call it as a function. The GIL is held, so that neither a fork nor the exit comes in between."""
        return _call(_library(), self.handle, Arguments(args))


class Module:
    """Loaded machine code. It is unloaded with the last of its functions."""

    def __init__(self, module: Object) -> None:
        self._module = module

    @classmethod
    def from_object_code(cls, code: bytes) -> Module:
        loader, files = _loader(), _function("ffi.Array")(code)
        return cls(_function("tvm_ffi_orcjit.SessionLoadModule")(loader, files, "", None, None))

    @classmethod
    def from_library(cls, library: bytes) -> Module:
        import tempfile

        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(library)
            file.flush()
            return cls(_function("ffi.ModuleLoadFromFile")(file.name))

    def get(self, name: str) -> Object | None:
        return _function("ffi.ModuleGetFunction")(self._module, name, False)

    def __getitem__(self, name: str) -> Object:
        if (function := self.get(name)) is None:
            raise KeyError(name)
        return function


class Arguments:
    """Python values as the library's `TVMFFIAny`s, with the memory that those point to.

    An array is a NumPy array, or the pair of its address and its number of elements.
    """

    def __init__(self, values: Sequence[Any]) -> None:
        self._kept: list[Any] = list(values)
        self.count, self.packed = len(values), b"".join(map(self._pack, values))

    def _pack(self, value: Any) -> bytes:
        if isinstance(value, np.ndarray):
            return self._tensor(value.ctypes.data, value.shape or (1,))
        if isinstance(value, tuple):
            return self._tensor(value[0], value[1:])
        if isinstance(value, Object):
            return _ANY.pack(value.type_index, 0, value.handle)
        if isinstance(value, str):
            return _ANY.pack(_TEXT, 0, self.address_of(value.encode()))
        if isinstance(value, bytes):
            return _ANY.pack(_BYTES, 0, self.address_of(_BYTE_ARRAY.pack(self.address_of(value), len(value))))
        if value is None:
            return _ANY.pack(_NONE, 0, 0)
        return _ANY.pack(_BOOL if isinstance(value, bool) else _INT, 0, value)

    def _tensor(self, data: int, shape: Sequence[int]) -> bytes:
        """Pack a `DLTensor`. It has no dtype, since kernels are built without checks."""
        sides = self.address_of(struct.pack(f"{len(shape)}q", *shape))
        return _ANY.pack(
            _TENSOR, 0, self.address_of(_DL_TENSOR.pack(data, _DL_CPU, 0, len(shape), 0, sides, 0, 0))
        )

    def address_of(self, content: bytes) -> int:
        self._kept.append(content)
        return _address_of_bytes(content)


def call_packed(first: bytes, *args: Any) -> Any:
    """Do what the function of python_caller.ll does, more slowly, for a library that lacks that."""
    arguments = Arguments(args)
    arguments.packed = first[_ANY.size :] + arguments.packed
    arguments.count = len(arguments.packed) // _ANY.size
    return _call(_library(releases_gil=True), _ANY.unpack_from(first)[2], arguments)


def python_function(definition: int) -> Any:
    """Return the built-in function that a `PyMethodDef` at this address describes."""
    new = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCFunction_NewEx", ctypes.pythonapi))
    return new(definition, None, None)


_address_of_bytes = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(
    ("PyBytes_AsString", ctypes.pythonapi)
)


def _call(library: ctypes.CDLL, function: int, arguments: Arguments) -> Any:
    result = ctypes.create_string_buffer(_ANY.size)
    if library.TVMFFIFunctionCall(function, arguments.packed, arguments.count, result):
        library.TVMFFIErrorMoveFromRaised(ctypes.byref(error := ctypes.c_void_p()))
        message = ctypes.string_at((error.value or 0) + _OBJECT_HEADER + _BYTE_ARRAY.size, _BYTE_ARRAY.size)
        raise RuntimeError(ctypes.string_at(*_BYTE_ARRAY.unpack(message)).decode(errors="replace"))
    type_index, _, value = _ANY.unpack(result.raw)
    if type_index >= _FIRST_OBJECT:
        return Object(type_index, value)
    return None if type_index == _NONE else value


@functools.cache
def _function(name: str) -> Object:
    handle, text = ctypes.c_void_p(), name.encode()
    _library().TVMFFIFunctionGetGlobal(
        _BYTE_ARRAY.pack(_address_of_bytes(text), len(text)), ctypes.byref(handle)
    )
    if handle.value is None:
        raise CompileError(f"the installed TVM FFI lacks {name}: install autosparse's dependencies again")
    return Object(_FUNCTION, handle.value)


@functools.cache
def _loader() -> Object:
    """Return LLVM's linker for object code in memory. Kernels need no constructors, so it has no runtime."""
    _library()
    ctypes.PyDLL(_library_file("tvm_ffi_orcjit"))
    return _function("tvm_ffi_orcjit.ExecutionSession")(None, 0)


@functools.cache
def _library(releases_gil: bool = False) -> ctypes.CDLL:
    """Load the FFI library. Its symbols are made global, since generated code calls them."""
    library = (ctypes.CDLL if releases_gil else ctypes.PyDLL)(_library_file("tvm_ffi"), ctypes.RTLD_GLOBAL)
    library.TVMFFIFunctionCall.argtypes = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int32, ctypes.c_char_p
    library.TVMFFIObjectDecRef.argtypes = (ctypes.c_void_p,)
    return library


def _library_file(package: str) -> str:
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise CompileError(
            f"running a kernel needs {package}: pip install apache-{package.replace('_', '-')}"
        )
    ending = "dylib" if sys.platform == "darwin" else "so"
    return str(Path(spec.origin).with_name("lib") / f"lib{package}.{ending}")
