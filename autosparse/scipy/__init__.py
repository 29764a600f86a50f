"""The interface for SciPy's solvers."""
