"""Sparsity patterns, their features, and the files and generators that they come from."""
