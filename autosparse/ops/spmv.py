"""`y = A @ x` for a dense vector x."""

from autosparse.errors import InputError
from autosparse.ops.spmm import Spmm


class Spmv(Spmm):
    name = "spmv"

    def feature_shape(self, width: int | None) -> tuple[int, ...]:
        if width not in (None, 1):
            raise InputError(f"spmv multiplies a vector, so it takes no width; got {width!r}")
        return ()
