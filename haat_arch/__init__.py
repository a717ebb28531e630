"""HAAT super-resolution, as a library and as a BasicSR plugin.

Importing this package loads neither torch nor BasicSR: the names below load on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from . import plugin

if TYPE_CHECKING:
    from .checkpoint.loading import load
    from .haat_arch import HAAT
    from .inference.arrays import upscale

__all__ = ["HAAT", "load", "upscale"]
__version__ = "0.2.0"

_MODULES = {"HAAT": ".haat_arch", "load": ".checkpoint.loading", "upscale": ".inference.arrays"}

plugin.install()


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(_MODULES[name], __name__), name)
    if name in ("kernels", "spandrel"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
