"""Running any of PyTorch Geometric's `MessagePassing` layers on sparse kernels, by tracing it at each call.

The layer's own Python runs, but `x_i` and `x_j` are `EdgeTensor`s, which record what is done to them. Their
aggregation then runs as one kernel. A function that has no rule gets real tensors, and runs as before.
"""
