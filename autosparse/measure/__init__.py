"""Verifying and timing built kernels, in a process of their own."""
