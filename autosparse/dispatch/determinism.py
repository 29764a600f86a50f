"""Whether the user has asked for the same bits in every run."""

import os
import sys

_ALWAYS = os.environ.get("AUTOSPARSE_DETERMINISTIC", "") not in ("", "0")


def is_deterministic() -> bool:
    torch = sys.modules.get("torch")
    return _ALWAYS or (torch is not None and torch.are_deterministic_algorithms_enabled())
