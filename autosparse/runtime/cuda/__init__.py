"""Calling CUDA kernels. Needs only NumPy, tvm_ffi, nvcc and the driver."""
