"""Every error that autosparse raises."""


class AutosparseError(Exception):
    """The base of all autosparse errors."""


class InputError(AutosparseError, ValueError):
    """An argument or a file holds a value that cannot be used."""


class ResultTooLargeError(InputError, MemoryError):
    """A result would not fit in the memory that is free."""


class InputTypeError(AutosparseError, TypeError):
    """An argument has a type or dtype that cannot be used."""


class LogError(AutosparseError):
    """The tuning log cannot be read or written."""


class TuningError(AutosparseError):
    """A search ended without a kernel that works."""


class CompileError(AutosparseError):
    """A kernel is not in the cache, and cannot be compiled here."""


class DeviceError(AutosparseError):
    """A GPU or its compiler failed. After a kernel's fault, the process cannot use that GPU again."""
