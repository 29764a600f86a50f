"""Integer arithmetic for sizes and indices."""

from typing import Any


def ceil_div(dividend: Any, divisor: Any) -> Any:
    """Divide integers, or arrays of them, and round up.

    >>> ceil_div(7, 2)
    4
    """
    return -(-dividend // divisor)


def power_below(number: float) -> int:
    """Return the greatest power of two that is at most this number, or else 1."""
    return 1 << (max(int(number), 1).bit_length() - 1)


def power_above(number: int) -> int:
    """Return the least power of two that is at least this number."""
    return 1 << max(number - 1, 0).bit_length()
