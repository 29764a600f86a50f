"""Which lookups a processor can do in its registers."""

from autosparse.hardware.devices import Cpu

_FORMS = {("float32", 16): 512, ("float64", 8): 512, ("float32", 8): 256}  # the bits of each vector


def permutes(device: Cpu, dtype: str, lanes: int, size: int) -> bool:
    """Return whether permutes can pick a vector of `lanes` elements from an array of `size`."""
    bits = _FORMS.get((dtype, lanes))
    vectors = (
        (1, 2, 4) if bits == 512 else (1, 2)
    )  # AVX2 picks from one vector at a time, and AVX-512 from two
    return bits is not None and bits <= device.widest("permute") and size / lanes in vectors
