"""Calling built kernels, on threads. Needs only NumPy and tvm_ffi."""
