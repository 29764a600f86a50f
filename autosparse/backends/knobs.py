"""The knobs that every target has, each with its own rule for when they apply. And some arithmetic."""

from autosparse.knobs import Knob

UNROLL = Knob("unroll", (1, 2, 4, 8, 16, 32), 1)
ORDER = Knob("order", ("natural", "length", "neighbours"), "natural")
SPLIT = Knob("split", ("rows", "work", "entries"), "work", relevance=0.1)

FLAG = (False, True)


def power_below(number: float) -> int:
    """The greatest power of two that is at most this, or else 1."""
    return 1 << max(int(number), 1).bit_length() - 1


def power_above(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
