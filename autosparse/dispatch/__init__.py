"""Choosing a kernel for each call without measuring, and keeping it for the next."""
