"""Faster PyTorch models. Importing this registers the ops in `torch.ops.autosparse`."""

import autosparse.torch.routing  # noqa: F401
from autosparse.torch.accelerating import accelerate, restore
from autosparse.torch.compressing import compress
from autosparse.torch.report import Layer, Report

__all__ = ["Layer", "Report", "accelerate", "compress", "restore"]
