"""The Python interface: the sparse tensor, the operator functions, tuning, compiling and queries."""
