"""From knob values to a plan: the CPU schedule, its defaults and the user's pins."""
