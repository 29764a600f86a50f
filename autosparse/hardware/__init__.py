"""Processors and their limits."""
