"""The hand-over to the torch front end, for calls and values that autograd or a compiler follows."""

from types import ModuleType


def torch_routing() -> ModuleType:
    """Import the torch front end, which a user whose tensors need a gradient may not have done.

    This is the package's one import from a higher layer.
    """
    from autosparse.torch import routing

    return routing
