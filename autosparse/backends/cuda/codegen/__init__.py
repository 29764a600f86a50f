"""The CUDA code generator: the launches of each kind of formula."""
