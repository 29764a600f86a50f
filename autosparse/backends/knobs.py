"""The knobs that every back end has. Each back end adds its own rule for when they apply."""

from autosparse.formats.orders import REORDERINGS
from autosparse.knobs import Knob

UNROLL = Knob("unroll", (1, 2, 4, 8, 16, 32), 1)
ORDER = Knob("order", ("natural", "length", *REORDERINGS), "natural")

FLAG = (False, True)
