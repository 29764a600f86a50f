"""Checking that a machine has what a bundle needs. This file imports none of it at the top."""

from collections.abc import Mapping
from importlib import import_module

from autosparse.errors import InputError

RUNNER_NEEDS = {"numpy": "numpy", "scipy": "scipy", "cuda.bindings": "cuda-bindings"}  # each module's package


def require(packages: Mapping[str, str]) -> None:
    """Import each module, and name all the packages that are missing or broken."""
    missing = []
    for module, package in packages.items():
        try:
            import_module(module)
        except ImportError as error:
            missing.append(f"{package} ({error})")
    if missing:
        raise InputError(f"this bundle needs Python packages that do not import: {', '.join(missing)}")
