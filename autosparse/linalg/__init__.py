"""Iterative solvers with SciPy's signatures, whose products and vector updates are fused and threaded."""

from autosparse.linalg.krylov import bicgstab, cg

__all__ = ["bicgstab", "cg"]
