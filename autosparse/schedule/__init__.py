"""From knob values to a plan: each target's schedules, their defaults and the user's pins."""
