"""Kernels for the pruned layers of a network: linear maps and convolutions, in int8, bfloat16 or float32."""
