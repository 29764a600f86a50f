"""SciPy's arrays and linear operators, with products that run on autosparse."""
