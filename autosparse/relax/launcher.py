"""The code through which a Relax module calls its kernels. launcher.ll says how it works."""

from collections.abc import Sequence
from importlib.resources import files

from autosparse.hardware.isa import MACHINE, Extension


def launcher_source(extensions: Sequence[Extension], machine: str = MACHINE) -> str:
    """Return LLVM IR that extends the pool's, and refuses to run kernels without these extensions."""
    lines = [files(__package__).joinpath(name).read_text() for name in ("launcher.ll", f"{machine}.ll")]
    rows = []
    for extension in extensions:
        name, text = f"@name.{extension.flag}", f" {extension.flag},"
        lines.append(f'{name} = internal constant [{len(text) + 1} x i8] c"{text}\\00"')
        numbers = ", ".join(f"i32 {n}" for n in (*extension.word, extension.bit, extension.state))
        rows.append(f"%Extension {{ ptr {name}, {numbers} }}")
    rows.append("%Extension zeroinitializer")
    lines.append(f"@extensions = internal constant [{len(rows)} x %Extension] [{', '.join(rows)}]")
    return "\n".join(lines)
