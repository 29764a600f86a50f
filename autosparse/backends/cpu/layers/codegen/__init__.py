"""The code generator for layers. `kernel` puts the other modules together."""
